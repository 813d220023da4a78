"""The table of fits that drives the contract suite. A new fit joins it with one row."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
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
    bits: int = 24
    """How far the data is scaled up to make integers."""
    lengths: tuple = ()
    """The options that are in the data's units."""

    def scaled(self, power, data, weights):
        options = {
            name: np.ldexp(np.asarray(self.fit.keywords[name], data[0].dtype), power) for name in self.lengths
        }
        return self.fit(*data, weights=weights, **options)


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


def noisy(rng, exact):
    """Points with noise, each set turned and moved at random."""
    order, batch = exact.shape[-1], exact.shape[:-2]
    turns = np.linalg.qr(rng.standard_normal((*batch, order, order)))[0]
    return (exact + 0.05 * rng.standard_normal(exact.shape)) @ turns + rng.standard_normal((*batch, 1, order))


def arc(*semi_axes, height=None):
    def sample(rng, shape):
        angle = rng.uniform(0, 5, shape)
        heights = [] if height is None else [rng.uniform(0, height, shape)]
        return (
            noisy(rng, np.stack([semi_axes[0] * np.cos(angle), semi_axes[1] * np.sin(angle), *heights], -1)),
        )

    return sample


def pairs(rng, shape):
    source = cloud(rng, shape, (3, 2, 1))
    return source, 1.5 * noisy(rng, source + rng.standard_normal(source.shape) / 2)


def wave(p, x):
    return p[0] * jnp.sin(x / p[1])


ROUND = {"mse": 2, "center": 1, "radius": 1}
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
    Row(
        "curve",
        partial(jaxfit.fit_curve, wave, start=np.ones(2, np.float32)),
        series,
        {"mse": 2, "rss": 2, "params": 1},
        ("residuals",),
        bits=0,
        lengths=("start",),
    ),
    Row("circle", jaxfit.fit_circle, arc(2, 2), ROUND),
    Row(
        "ellipse",
        jaxfit.fit_ellipse,
        arc(3, 1.5),
        {"mse": 2, "center": 1, "semi_axes": 1, "angle": 0},
    ),
    Row(
        "cylinder",
        jaxfit.fit_cylinder,
        arc(2, 2, height=5),
        {"mse": 2, "point": 1, "axis": 0, "radius": 1},
    ),
    Row(
        "york",
        partial(jaxfit.fit_york, sigma=np.float32([0.5, 0.25]), correlation=np.float32(0.25)),
        points(2, 0.3),
        LINE,
    ),
    Row(
        "align",
        partial(jaxfit.align, scale=True),
        pairs,
        {"mse": 2, "rotation": 0, "translation": 1, "scale": 0},
        ("distances",),
    ),
]
ROW = {row.name: row for row in FITS}
LEADERS = [ROW[name] for name in ("plane", "lstsq", "curve", "align")]
"""One row for each set of derivative rules. The checks that are slowest to compile run only on these."""
