"""The table of fits that drives the contract suite. A new fit joins it with one row."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

import jaxfit
from tests.support import cloud


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    name: str
    fit: Callable
    """Takes the data, then `weights`."""
    sample: Callable
    """Float64 data, as a tuple, from a generator and the shape `(..., n)`."""
    fields: dict
    """Each smooth field, and the power of the data's scale that it carries, if it carries one."""
    methods: tuple = ("residuals", "project")
    """Those that take the data."""
    tolerance: float = 3e-7


def points(*deviations):
    return lambda rng, shape: (cloud(rng, shape, deviations),)


def system(rng, shape):
    a = rng.standard_normal((*shape, 2)) + 1
    return a, a @ [1, -2] + rng.standard_normal(shape) + 3


def series(rng, shape):
    x = rng.uniform(1, 4, shape)
    return x, np.sin(x) + 0.3 * rng.standard_normal(shape)


def reciprocal(x):
    return 1 / x


LINEAR = {"mse": 2, "rss": 2, "r_squared": 0}
FLAT = {"mse": 2, "centroid": 1}
LINE = FLAT | {"r": 1, "theta": 0, "direction": 0, "normal": 0, "slope": 0, "intercept": 1}
PLANE = FLAT | {"normal": 0, "offset": 1, "variances": 2}
SUBSPACE = FLAT | {"basis": 0, "variances": 2}

FITS = [
    Row("line", jaxfit.fit_line, points(2, 0.3), LINE),
    Row(
        "descent",
        partial(jaxfit.descend_line, steps=8),
        points(2, 0.3),
        FLAT | {"r": 1, "theta": 0},
        ("residuals",),
    ),
    Row("plane", jaxfit.fit_plane, points(3, 1.5, 0.2), PLANE),
    Row(
        "subspace",
        partial(jaxfit.fit_subspace, dim=2),
        points(5, 2.5, 1, 0.4, 0.1),
        SUBSPACE,
        ("distances", "project"),
    ),
    Row(
        "lstsq",
        partial(jaxfit.lstsq, intercept=True),
        system,
        LINEAR | {"coef": 0, "intercept": 1},
        ("residuals",),
    ),
    Row(
        "polynomial",
        partial(jaxfit.fit_polynomial, degree=2),
        series,
        LINEAR | {"coef": None},
        ("residuals",),
    ),
    Row(
        "basis",
        partial(jaxfit.fit_basis, basis=(operator.pos, reciprocal)),
        series,
        LINEAR | {"coef": None},
        ("residuals",),
    ),
]
