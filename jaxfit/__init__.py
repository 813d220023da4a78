"""Batched, differentiable fits on JAX."""

from jaxfit._geometry.descent import LineDescent, descend_line
from jaxfit._geometry.line import LineFit, fit_line, line_mse
from jaxfit._geometry.subspace import PlaneFit, SubspaceFit, fit_plane, fit_subspace
from jaxfit._interface.status import Status
from jaxfit._moments.grouped import grouped_moments
from jaxfit._moments.moments import Moments, moments
from jaxfit._moments.rolling import rolling_moments
from jaxfit._regression.basis import BasisFit, fit_basis
from jaxfit._regression.lstsq import LstsqFit, lstsq
from jaxfit._regression.polynomial import PolynomialFit, fit_polynomial

__all__ = [
    "BasisFit",
    "LineDescent",
    "LineFit",
    "LstsqFit",
    "Moments",
    "PlaneFit",
    "PolynomialFit",
    "Status",
    "SubspaceFit",
    "descend_line",
    "fit_basis",
    "fit_line",
    "fit_plane",
    "fit_polynomial",
    "fit_subspace",
    "grouped_moments",
    "line_mse",
    "lstsq",
    "moments",
    "rolling_moments",
]
