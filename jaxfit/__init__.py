"""Batched, differentiable fits on JAX."""

import importlib
from types import ModuleType

from jaxfit._geometry.align import AlignFit, align
from jaxfit._geometry.cylinder import CylinderFit, fit_cylinder
from jaxfit._geometry.descent import LineDescent, descend_line
from jaxfit._geometry.ellipse import EllipseFit, fit_ellipse
from jaxfit._geometry.line import LineFit, fit_line, line_mse
from jaxfit._geometry.sphere import SphereFit, fit_circle, fit_sphere
from jaxfit._geometry.subspace import PlaneFit, SubspaceFit, fit_plane, fit_subspace
from jaxfit._geometry.york import YorkFit, fit_york
from jaxfit._interface.status import Status
from jaxfit._moments.grouped import grouped_moments
from jaxfit._moments.moments import Moments, moments
from jaxfit._moments.rolling import rolling_moments
from jaxfit._outliers.ransac import RansacFit, ransac
from jaxfit._outliers.robust import RobustFit, robust
from jaxfit._regression.basis import BasisFit, fit_basis
from jaxfit._regression.curve_fit import CurveFit
from jaxfit._regression.lstsq import LstsqFit, lstsq
from jaxfit._regression.nonlinear import fit_curve
from jaxfit._regression.polynomial import PolynomialFit, fit_polynomial

__all__ = [
    "AlignFit",
    "BasisFit",
    "CurveFit",
    "CylinderFit",
    "EllipseFit",
    "LineDescent",
    "LineFit",
    "LstsqFit",
    "Moments",
    "PlaneFit",
    "PolynomialFit",
    "RansacFit",
    "RobustFit",
    "SphereFit",
    "Status",
    "SubspaceFit",
    "YorkFit",
    "align",
    "descend_line",
    "fit_basis",
    "fit_circle",
    "fit_curve",
    "fit_cylinder",
    "fit_ellipse",
    "fit_line",
    "fit_plane",
    "fit_polynomial",
    "fit_sphere",
    "fit_subspace",
    "fit_york",
    "grouped_moments",
    "line_mse",
    "lstsq",
    "moments",
    "ransac",
    "robust",
    "rolling_moments",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # It needs matplotlib, which is optional.
        return importlib.import_module("jaxfit.plot")
    raise AttributeError(f"module 'jaxfit' has no attribute {name!r}")
