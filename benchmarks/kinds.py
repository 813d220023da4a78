"""Each public fit as the sweep sees it: its data at any size, its answer, and its peers."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks import by_hand, geometry, nonlinear, regression
from benchmarks.harness import random


class Kind(NamedTuple):
    sample: Callable
    """The data for `(count, rows, columns)`."""
    fit: Callable
    """Takes the data, then weights."""
    answer: Callable
    peers: dict
    """Functions of one set and its weights, whose second output is the answer. The first is the reference."""
    columns: tuple = (2, 2)
    cost: int = 1
    """How many times smaller its data is made, for slow peers."""
    converged: dict | None = None
    """The options that make the reference exact."""
    rows: int = 0
    """The fewest that it needs, whatever the columns."""


def cloud(*shape):
    return geometry.points_and_weights(shape, weighted=False)


def by_eigh(points, w):
    out = geometry.by_eigh(points, w)
    return out, out[0][0]


def by_formula(points, w):
    out = geometry.formula(points, w)
    return out, out[0]


def linear(design=lambda a: a):
    def peer(solver, x, b, w):
        a, root = design(x), 1 if w is None else jnp.sqrt(w)
        return None, solver((a.T * root).T, b * root)

    return {name: partial(peer, solver) for name, solver in regression.solvers("auto").items()}


def series(count, rows, _):
    x = np.float32(np.random.default_rng(0).uniform(0, 3, (count, rows)))
    return x, decay([3, 1, 1], x) + 0.05 * random(count, rows)


def decay(p, x):
    return p[0] * jnp.exp(-p[1] * x) + p[2]


START, BASIS = np.float32([2.5, 1.2, 0.8]), (jnp.ones_like, jnp.sqrt, jnp.square)


def by_marquardt(x, y, w, steps=5):
    return by_hand.marquardt(lambda p: decay(p, x) - y, jnp.asarray(START, x.dtype), w, steps)


def shape(name, order, cost, peer=None):
    fit, peer = getattr(jaxfit, f"fit_{name}"), peer or getattr(by_hand, name)
    return Kind(
        lambda *size: (nonlinear.on_shape(name, *size),),
        fit,
        mse,
        {"JAX by hand": peer},
        order,
        cost,
        {"steps": 40},
    )


def contaminated(*size):
    """One row in five is far off."""
    a, b = regression.system(size)
    return a, b + np.float32(20) * random(*b.shape, seed=4) * (np.arange(size[1]) % 5 == 4)


def cluttered(count, rows, _):
    x, noise = random(count, rows), np.random.default_rng(1).uniform(-1, 1, (count, rows))
    offsets = np.where(np.arange(rows) % 5 == 4, 3 * noise + np.sign(noise), 0.01 * noise)
    return (np.float32(np.stack([x, x / 2 + offsets], -1)),)


def eight_groups(points):
    return np.arange(points.shape[-2]) * 5 % 8


def sums(fit, peer, columns, cost=1, first=0):
    """The answer is the variances of the first column, from the `first` that is not empty."""

    def with_answer(points, w):
        out = peer(points, w)
        return out, jnp.atleast_1d(out[1][..., 0, 0])[first:]

    def answer(found):
        return found.covariance[..., 0, 0].reshape(len(found), -1)[:, first:]

    return Kind(cloud, fit, answer, {"JAX by hand": with_answer}, columns, cost, rows=32)


def mse(fit):
    return fit.mse


def coef(fit):
    return fit.coef


def least_variance(fit):
    return fit.variances[..., -1]


DESCEND = partial(jaxfit.descend_line, steps=30)
EIGH = {"JAX eigh": by_eigh}
KINDS = {
    "line": Kind(cloud, jaxfit.fit_line, mse, EIGH | {"jnp formula": by_formula}),
    "descent": Kind(
        cloud,
        DESCEND,
        mse,
        EIGH | {"optax on the points": by_hand.descent},
        cost=4,
    ),
    "plane": Kind(cloud, jaxfit.fit_plane, mse, EIGH, (3, 6)),
    "subspace": Kind(cloud, partial(jaxfit.fit_subspace, dim=1), least_variance, EIGH, (3, 200)),
    "lstsq": Kind(lambda *size: regression.system(size), jaxfit.lstsq, coef, linear(), (1, 200)),
    "polynomial": Kind(
        series,
        partial(jaxfit.fit_polynomial, degree=3),
        coef,
        linear(lambda x: jnp.vander(x, 4, True)),
        cost=2,
    ),
    "basis": Kind(
        series,
        partial(jaxfit.fit_basis, basis=BASIS),
        coef,
        linear(lambda x: jnp.stack([f(x) for f in BASIS], -1)),
        cost=2,
    ),
    "curve": Kind(
        series,
        partial(jaxfit.fit_curve, decay, start=START),
        mse,
        {"JAX by hand": by_marquardt},
        cost=4,
        converged={"steps": 40},
    ),
    "circle": shape("circle", (2, 2), 4, by_hand.sphere),
    "sphere": shape("sphere", (3, 6), 4),
    "ellipse": shape("ellipse", (2, 2), 16),
    "cylinder": shape("cylinder", (3, 3), 32)._replace(converged={"steps": 40, "more": 9}),
    "york": Kind(
        lambda *size: nonlinear.with_errors(*size[:2]),
        lambda p, s, w: jaxfit.fit_york(p, w, sigma=s),
        lambda fit: fit.slope,
        {"JAX by hand": lambda *xs, **k: by_hand.york(*xs, **k)[::-1]},
        cost=4,
        converged={"steps": 40},
    ),
    "align": Kind(
        lambda *size: (x := random(*size), nonlinear.noisy(x)),
        jaxfit.align,
        mse,
        {"JAX by hand": by_hand.align},
        (2, 8),
        2,
    ),
    "robust": Kind(
        contaminated,
        lambda a, b, w: jaxfit.robust(jaxfit.lstsq, a, b, weights=w, loss="huber"),
        lambda found: found.fit.coef,
        {"JAX by hand": by_hand.huber},
        (1, 8),
        16,
        {"steps": 200},
        rows=50,
    ),
    "ransac": Kind(
        cluttered,
        lambda x, w: jaxfit.ransac(jaxfit.fit_line, x, weights=w, key=jax.random.key(0), threshold=0.1),
        lambda found: found.fit.mse,
        {"JAX by hand": by_hand.ransac},
        cost=8,
        converged={"trials": 64},
        rows=30,
    ),
    "moments": sums(lambda x, w: jaxfit.moments(x, weights=w), by_hand.moments, (1, 200)),
    "rolling": sums(
        lambda x, w: jaxfit.rolling_moments(x, weights=w, window=16), by_hand.rolling, (1, 6), 8, first=15
    ),
    "grouped": sums(
        lambda x, w: jaxfit.grouped_moments(x, weights=w, groups=eight_groups(x), num_groups=8),
        lambda x, w: by_hand.grouped(x, w, eight_groups(x), 8),
        (1, 12),
        2,
    ),
}
