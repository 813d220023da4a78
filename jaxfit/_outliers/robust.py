"""M-estimation, by reweighting from a start that outliers have not moved."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres
from jax.typing import ArrayLike

from jaxfit._fit import Fit
from jaxfit._interface.inputs import as_choice, as_length, resolution
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._kernel import Argument, Kernel, staged
from jaxfit._numerics.batches import batch_shape, select, vectorized
from jaxfit._numerics.derivatives import divide, known, sqrt
from jaxfit._numerics.double import EPS
from jaxfit._numerics.queues import iterate
from jaxfit._outliers.median import quantile, threshold
from jaxfit._outliers.result import Guarded
from jaxfit._outliers.sampling import search, trials_for
from jaxfit._outliers.wrapped import Recipe, Wrapped, take_apart

# The factor of a row's weight, from its distance over the scale.
# All but L1 are 95% efficient on Gaussian noise.
LOSSES: dict[str, Callable[[Array], Array]] = {
    "tukey": lambda u: (1 - jnp.minimum(u / 4.685, 1) ** 2) ** 2,
    "huber": lambda u: 1.345 / jnp.maximum(u, 1.345),
    "cauchy": lambda u: 1 / (1 + (jnp.minimum(u, 1e100) / 2.385) ** 2),
    "l1": lambda u: 1e-4 / jnp.maximum(u, 1e-4),
}
_GAUSSIAN_MEDIAN = 0.6744897501960817
_OUTLIERS, _RISK, _MOST_TRIALS = 0.4, 1e-6, 2000  # For the start.
_LARGEST_SAMPLE = 32  # Larger ones are slow to fit and seldom clean, so the start is then the plain fit.
_STEPS = 2000
_TOLERANCE = {np.float32: 1e-6, np.float64: 1e-11}  # Of the scale, for the last move of a row.


class RobustFit(Guarded):
    """A fit whose weights are a fixed point: they follow from its own distances.

    Its uncertainty allows for that, and the inner fit's does not.
    """

    weights: Array
    """`(..., n)`: the caller's weights, times a factor from 0 to 1 that falls with the distance."""
    scale: Array
    """The standard deviation of the inliers' errors: unless it was given, their median size over 0.6745."""
    steps: Array
    """How many times the rows were fitted."""
    _inflation: Array

    def _widened(self, method: Callable[..., Array], power: int, absolute_sigma: bool | None) -> Array:
        trusts = self.fit._trusts(absolute_sigma)
        error, factor = method(absolute_sigma=trusts), self._inflation[..., int(trusts)] ** power
        return error * factor[(..., *[None] * min(power, error.ndim - factor.ndim))]


def robust(
    fit: Callable[..., Any],
    *data: Any,
    weights: ArrayLike | None = None,
    loss: str = "tukey",
    start: Any = None,
    scale: ArrayLike | None = None,
) -> RobustFit:
    """Minimise `sum(weights * loss(distances / scale))`, in which a far row counts for little.

    It starts from the least median distance among fits to random samples of rows. With Tukey's loss, 40% of
    gross outliers then do not move it. The other losses give every row some pull. Derivatives are those of
    the fixed point, with the scale moving too.

    Args:
        fit: any of jaxfit's fits. Bind its options with `functools.partial`.
        *data: the arguments of `fit` before its weights.
        weights: `(..., n)` factors of the losses, or a boolean mask. The median is weighted too.
        loss: `"tukey"`, `"huber"`, `"cauchy"` or `"l1"`.
        start: an earlier result to start from instead.
        scale: `(...)`, the standard deviation of an inlier's error. By default it is estimated at each step.

    >>> points = [[0, 1], [1, 3], [2, 5], [3, 7], [4, 9], [1, 9], [3, 0]]
    >>> found = jaxfit.robust(jaxfit.fit_line, points)
    >>> print(f"{found.fit.slope:.3f}", found.weights.round(1))
    2.000 [1. 1. 1. 1. 1. 0. 0.]
    """
    recipe, args = take_apart(fit, data, weights)
    start = start.fit if isinstance(start, Guarded) else start
    if start is not None and not isinstance(start, Fit):
        raise TypeError(f"start is {type(start).__name__}, but must be the result of an earlier fit")
    scale = None if scale is None else as_length("scale", scale)
    return _kernel(recipe)(args, start, scale, loss=as_choice("loss", loss, LOSSES))


class _Scaling(NamedTuple):
    """How the scale follows from the distances."""

    given: Array | None
    share: Array
    """Of the weight, that lies within the median. It holds more rows than a fit can pass through."""
    floor: Array
    """The rounding of the data."""

    def factors(self, distances: Array, weights: Array, loss: str) -> tuple[Array, Array]:
        """Of the weights, and the scale. A row at distance NaN keeps its weight, for the fit to flag."""
        scale = self.given
        if scale is None:
            scale = jnp.maximum(quantile(distances, weights, self.share) / _GAUSSIAN_MEDIAN, self.floor)
        ratios = jnp.where(jnp.isnan(distances), 0, jnp.minimum(distances, np.finfo(distances.dtype).max))
        return LOSSES[loss](ratios * (1 / scale[..., None])), scale


class _State(NamedTuple):
    fit: Fit
    distances: Array
    """From which the fit's weights came."""
    last: Array
    """From the fit."""
    following: Array
    """For the next weights."""
    steps: Array
    is_settled: Array
    is_busy: Array


@functools.lru_cache(256)
def _kernel(recipe: Recipe) -> Kernel:
    def solve(args: tuple, start: Fit | None, scale: Array | None, loss: str) -> tuple:
        return _solve(Wrapped(args, recipe), start, scale, loss)

    def vary(solved: tuple, args: tuple, _: Any, scale: Array | None, loss: str) -> tuple:
        return _vary(solved[0], solved[1], Wrapped(args, recipe), scale, loss)

    def robust(solved: tuple, args: tuple, *_: Any, loss: str) -> RobustFit:
        return _result(solved[0], solved[1], Wrapped(args, recipe), loss)

    return staged(
        solve, vary, robust, recipe.argument("fit"), Argument("start", 0, False), Argument("scale", 0, False)
    )


def _solve(wrapped: Wrapped, start: Fit | None, scale: Array | None, loss: str) -> tuple[_State, _Scaling]:
    batch, weights = batch_shape((wrapped, start, scale), wrapped.rank), wrapped.prior()
    blank, count = wrapped.blank(batch), (weights > 0).sum(-1)
    size, target = blank.min_points, wrapped.data[-1]
    sizes = jnp.abs(target.astype(wrapped.dtype)).max(range(wrapped.rank + 1, target.ndim))
    magnitude = threshold(sizes, weights, jnp.asarray(0.5), bits=0).astype(float)
    eps = max(resolution(target), 256 * EPS)
    floor = jnp.maximum(magnitude * eps, np.finfo(wrapped.dtype).tiny * 2.0**24)
    is_valid = scale is None or scale > 0
    given = None if scale is None else jnp.where(is_valid, scale.astype(float), 1)
    scaling = _Scaling(given, jnp.clip((size + 1) / count, 0.5, 1), floor)

    def step(old: _State, data: tuple[Wrapped, _Scaling]) -> _State:
        wrapped, scaling = data
        factors, scale = scaling.factors(old.following, wrapped.prior(), loss)
        fit = wrapped.weighted(factors.astype(wrapped.dtype)).run()
        distances = wrapped.distances(fit)
        # A far row's move is known only to the rounding of its distance.
        allowed = (
            16 * np.finfo(wrapped.dtype).eps * distances
            + (_TOLERANCE[wrapped.dtype] * scale + 256 * EPS / eps * scaling.floor)[..., None]
        )
        is_settled = ((jnp.abs(distances - old.following) <= allowed) | (wrapped.prior() == 0)).all(-1)
        if loss == "l1":  # It creeps along edges that are nearly flat, unless it has momentum.
            slow = distances * jnp.clip(divide(distances, old.last, 1.0), 0.5, 2) ** 0.9
        else:  # The median can flip between two rows for ever, unless the steps are shortened.
            slow = (distances + old.following) / 2
        following = jnp.where((old.steps > 20)[..., None], slow, distances)
        is_busy = ~is_settled & has_values(fit.status) & (old.steps < _STEPS)
        return select(
            old.is_busy,
            _State(fit, old.following, distances, following, old.steps + 1, is_settled, is_busy),
            old,
        )

    first = _least_median(wrapped, size) if start is None else wrapped.distances(start._opened())
    first, zero = jnp.broadcast_to(first, (*batch, wrapped.length)), jnp.zeros(batch, jnp.int32)
    state = iterate(
        step,
        lambda state: state.is_busy,
        _State(blank, first, first, first, zero, zero > 0, zero == 0),
        (wrapped, scaling),
        wrapped.length,
    )
    fit = state.fit._replace(status=flag(state.fit.status, ~jnp.asarray(is_valid), Status.INVALID))
    return state._replace(fit=fit), scaling


def _least_median(wrapped: Wrapped, size: int) -> Array:
    """The distances from the best of enough hypotheses that one is all but sure to be free of outliers."""
    if size > _LARGEST_SAMPLE:
        return jnp.full(wrapped.length, jnp.nan, wrapped.dtype)

    def score(distances: Array, weights: Array, count: Array) -> Array:
        # A hypothesis passes through its sample, so those rows do not count toward the half.
        return threshold(distances, weights, jnp.minimum((count + size + 1) // 2 / count, 1), bits=4).astype(
            float
        )

    def needed(_: Array, weights: Array, count: Array) -> Array:
        return trials_for(jnp.maximum(jnp.ceil((1 - _OUTLIERS) * count), size), count, size, _RISK)

    seed, count = jnp.zeros((1,) * wrapped.rank + (2,), jnp.uint32), (wrapped.prior() > 0).sum(-1)
    return search(
        Wrapped(wrapped.args, wrapped.recipe.sketch()), size, seed, _MOST_TRIALS, score, needed, count
    ).distances


def _vary(state: _State, scaling: _Scaling, wrapped: Wrapped, scale: Array | None, loss: str) -> tuple:
    """Distances are a root of `distances - refitted(distances)`.

    A fit has few parameters, so that condition's Jacobian is the identity less a matrix of low rank, and a
    Krylov method inverts it in as many steps.
    """

    def reweighted(distances: Array, wrapped: Wrapped, scaling: _Scaling, dtype: Any = float) -> Wrapped:
        return wrapped.weighted(
            scaling.factors(distances, lax.stop_gradient(wrapped.prior()), loss)[0].astype(dtype)
        )

    def one(root: Array, wrapped: Wrapped, scaling: _Scaling, refit: Callable) -> Array:
        def condition(distances: Array) -> Array:
            return distances - jnp.nan_to_num(
                wrapped.distances(refit(reweighted(distances, wrapped, scaling)), float)
            )

        def solve(jacobian: Callable, y: Array) -> Array:
            return gmres(jacobian, y, tol=1e-9, restart=20, maxiter=5, solve_method="incremental")[0]

        return lax.custom_root(condition, root, lambda _, x: x, solve)

    if scale is not None:
        scaling = scaling._replace(given=known(scaling.given, scale.astype(float)))
    refit = reweighted(state.distances, *lax.stop_gradient((wrapped, scaling)), wrapped.dtype).varied()
    distances = vectorized(one, wrapped.rank)(state.distances.astype(float), wrapped, scaling, refit)
    fit = refit(reweighted(distances, wrapped, scaling))._replace(status=state.fit.status)
    return state._replace(fit=fit, distances=distances), scaling


def _result(state: _State, scaling: _Scaling, wrapped: Wrapped, loss: str) -> RobustFit:
    prior, status = wrapped.prior(), flag(state.fit.status, ~state.is_settled, Status.NOT_CONVERGED)
    prior = jnp.where(has_values(status)[..., None], prior, 0)
    factors, scale = scaling.factors(state.distances, prior, loss)
    # With psi(u) = u factor(u), an M-estimate's variance is mean(psi**2) / mean(psi')**2 times that of least
    # squares at unit noise. A secant stands for the slope, which for L1 is all in one step.
    u = jnp.where(prior > 0, jnp.minimum(state.distances / scale[..., None], 1e30), 0)
    psi, slope = (
        u * factors,
        sum(v * LOSSES[loss](jnp.abs(v)) * k for v, k in ((u + 0.25, 2), (u - 0.25, -2))),
    )
    squares, slopes, kept, rss, rows = (
        (prior * x).sum(-1) for x in (psi**2, slope, factors, psi * u, factors > 0)
    )
    ratio = divide(kept, slopes**2, 1.0) * squares
    inflation = jnp.stack([divide(ratio * rows, rss, 1.0), ratio], -1)
    return RobustFit(
        fit=state.fit,
        weights=prior * factors,
        scale=jnp.broadcast_to(scale, status.shape),
        steps=state.steps,
        _inflation=sqrt(inflation),
        status=status,
    )
