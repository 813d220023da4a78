"""Random sample consensus."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._fit import Fit
from jaxfit._interface.inputs import as_array, as_count, as_length
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._kernel import Argument, Kernel, staged
from jaxfit._numerics.batches import batch_shape, select
from jaxfit._numerics.queues import iterate
from jaxfit._outliers import median
from jaxfit._outliers.result import Guarded
from jaxfit._outliers.sampling import search, trials_for
from jaxfit._outliers.wrapped import Recipe, Wrapped, take_apart

_REFITS, _REFITS_UNCONVERGED = 100, 5


class RansacFit(Guarded):
    """The fit to the largest consensus that was found."""

    inliers: Array
    """`(..., n)`: the rows that `fit` is fitted to. They have weight, and lie within the threshold of it."""
    trials: Array
    """How many hypotheses were tried."""


def ransac(
    fit: Callable[..., Any],
    *data: Any,
    key: Array,
    threshold: ArrayLike,
    weights: ArrayLike | None = None,
    max_trials: int = 10_000,
    confidence: ArrayLike = 0.9999,
    hypothesis: Callable[..., Any] | None = None,
) -> RansacFit:
    """Fit the structure that holds the most rows, even if they are a minority.

    Each hypothesis is a fit to `min_points` random rows. The best has the least weighted sum of
    `min(distance, threshold)**2`. Its inliers are fitted and chosen again until they settle, and derivatives
    are those of that last fit. The status is `NOT_CONVERGED` if the inliers are no more than chance would
    give, or if the trials run out before the confidence is reached.

    Args:
        fit: any of jaxfit's fits. Bind its options with `functools.partial`.
        *data: the arguments of `fit` before its weights.
        key: a JAX random key, or `(...)` of them.
        threshold: `(...)`, the largest distance of an inlier, in the data's units.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        max_trials: the most hypotheses to try.
        confidence: `(...)`, the probability of having drawn a sample of inliers, at which the search ends.
        hypothesis: another of jaxfit's fits to the same data, to use on the samples. By default it is `fit`,
            in its closed form if it has one.

    >>> points = [[0, 1], [1, 3], [2, 5], [3, 7], [1, 9], [3, 0]]
    >>> found = jaxfit.ransac(jaxfit.fit_line, points, key=jax.random.key(0), threshold=0.1)
    >>> print(f"{found.fit.slope:.3f}", found.inliers.astype(int))
    2.000 [1 1 1 1 0 0]
    """
    recipe, args = take_apart(fit, data, weights)
    other, samples = (
        (None, None) if hypothesis is None else take_apart(hypothesis, data, weights, "hypothesis")
    )
    confidence = as_array("confidence", confidence)
    if isinstance(confidence, np.ndarray) and confidence.ndim == 0 and not 0 < confidence <= 1:
        raise ValueError(f"confidence is {confidence}, but must be above 0 and at most 1")
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(f"key is {key!r}, but must be a JAX key such as jax.random.key(0)")
    most = as_count("max_trials", max_trials, 1, 2**30)
    return _kernel(recipe, other)(
        args, samples, jax.random.key_data(key), as_length("threshold", threshold), confidence, most=most
    )


class _Consensus(NamedTuple):
    fit: Fit
    distances: Array
    """From the fit, or at first from the best hypothesis."""
    used: Array
    """The rows that were fitted."""
    refits: Array
    is_busy: Array


@functools.lru_cache(256)
def _kernel(recipe: Recipe, other: Recipe | None) -> Kernel:
    def solve(args: tuple, samples: Any, key: Array, limit: Array, confidence: Array, most: int) -> RansacFit:
        hypothesis = Wrapped(args, recipe.sketch()) if other is None else Wrapped(samples, other)
        return _solve(
            Wrapped(args, recipe),
            hypothesis,
            key[..., :2],
            limit.astype(float),
            1 - confidence.astype(float),
            most,
        )

    def vary(found: RansacFit, args: tuple, *_: Any, **__: Any) -> RansacFit:
        last = Wrapped(args, recipe).weighted(found.inliers.astype(np.float32))
        return found._replace(fit=last.varied()(last)._replace(status=found.fit.status))

    def ransac(found: RansacFit, *_: Any, **__: Any) -> RansacFit:
        return found

    options = (
        Argument(name, rank, False, False) for name, rank in (("key", 1), ("threshold", 0), ("confidence", 0))
    )
    return staged(
        solve, vary, ransac, recipe.argument("fit"), (other or recipe).argument("hypothesis"), *options
    )


def _solve(
    wrapped: Wrapped, hypothesis: Wrapped, seed: Array, limit: Array, risk: Array, most: int
) -> RansacFit:
    batch = batch_shape((wrapped, hypothesis, seed, limit, risk), wrapped.rank)
    blank = wrapped.blank(batch)
    size = (blank if hypothesis.args is wrapped.args else hypothesis.blank(())).min_points

    def measure(fit: Fit, rows: Wrapped, shared: tuple) -> tuple[Array, Array]:
        distances = rows.distances(fit)
        ratios = distances * (1 / shared[0][..., None])
        return distances, (rows.prior() * jnp.where(ratios < 1, ratios * ratios, 1)).sum(-1)

    def needed(distances: Array, rows: Wrapped, shared: tuple) -> Array:
        good = (distances <= shared[0][..., None]) & rows.present()
        return trials_for(good.sum(-1), rows.present().sum(-1), size, shared[1])

    is_valid = (limit > 0) & (limit < jnp.inf) & (risk >= 0) & (risk < 1)
    best = search(hypothesis, size, seed, most, measure, needed, (limit, jnp.where(is_valid, risk, 1)))
    distances = jnp.broadcast_to(best.errors.astype(wrapped.dtype), (*batch, wrapped.length))
    start = _Consensus(blank, distances, distances < 0, jnp.zeros(batch, int), jnp.ones(batch, bool))
    found = iterate(_refitted, lambda state: state.is_busy, start, (wrapped, limit), wrapped.length)

    present = wrapped.present()
    inliers = present & (found.distances <= limit[..., None])
    needed_now = trials_for(inliers.sum(-1), present.sum(-1), size, risk)
    is_sure = ((best.trials < most) | (most >= needed_now) | (risk == 0)) & (inliers == found.used).all(-1)
    is_sure &= _beats_chance(found.distances / limit[..., None], present, size, best.trials)
    fit = found.fit._replace(status=flag(found.fit.status, ~is_valid, Status.INVALID))
    return RansacFit(
        fit=fit,
        inliers=found.used,
        trials=best.trials,
        status=flag(fit.status, ~is_sure, Status.NOT_CONVERGED),
    )


def _refitted(old: _Consensus, data: tuple[Wrapped, Array]) -> _Consensus:
    wrapped, limit = data

    def chosen(distances: Array) -> Array:
        """Bad rows are chosen too, for the fit to flag. If none is near, all are."""
        near = (distances <= limit[..., None]) & (wrapped.prior() != 0)
        return (near | ~near.any(-1, keepdims=True) | ~wrapped.is_finite()) & (wrapped.prior() != 0)

    used = chosen(old.distances)
    fit = wrapped.weighted(used.astype(np.float32)).run()
    distances = wrapped.distances(fit)
    most = jnp.where(fit.status == Status.NOT_CONVERGED.value, _REFITS_UNCONVERGED, _REFITS)
    is_busy = (chosen(distances) != used).any(-1) & has_values(fit.status) & (old.refits < most)
    return select(old.is_busy, _Consensus(fit, distances, used, old.refits + 1, is_busy), old)


def _beats_chance(ratios: Array, present: Array, size: int, trials: Array) -> Array:
    """Whether the inliers are most of the rows, or more than so many trials would find among the outliers."""
    outliers = present & ~(ratios <= 1)
    others, count = outliers.sum(-1), present.sum(-1)
    # The outliers' density out to their median distance, with half as much again, gives a Poisson mean.
    reach = median.threshold(ratios.astype(np.float32), outliers, jnp.asarray(0.5), bits=3)
    mean, extra = 0.75 * others / jnp.maximum(reach - 1, 0.1), count - others - size
    surprise = extra * jnp.log(extra / mean) - extra + mean  # By Chernoff's bound.
    is_many = (2 * others < count) | ((extra > mean) & (surprise > jnp.log(10.0 * trials)))
    return (others == 0) | ((extra > 0) & is_many)
