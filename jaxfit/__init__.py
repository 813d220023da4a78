"""Batched, differentiable fits on JAX."""

from jaxfit._geometry.descent import LineDescent, descend_line
from jaxfit._geometry.line import LineFit, fit_line, line_mse
from jaxfit._geometry.subspace import PlaneFit, SubspaceFit, fit_plane, fit_subspace
from jaxfit._interface.status import Status

__all__ = [
    "LineDescent",
    "LineFit",
    "PlaneFit",
    "Status",
    "SubspaceFit",
    "descend_line",
    "fit_line",
    "fit_plane",
    "fit_subspace",
    "line_mse",
]
