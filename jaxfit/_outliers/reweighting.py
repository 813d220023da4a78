"""The fixed point at which a fit's weights follow from its own errors, and the derivatives of that point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.sparse.linalg import gmres

from jaxfit._fit import Fit
from jaxfit._interface.inputs import resolution
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._numerics.batches import batch_shape, select, vectorized
from jaxfit._numerics.derivatives import divide, known, sqrt
from jaxfit._numerics.double import EPS
from jaxfit._numerics.queues import iterate
from jaxfit._outliers.losses import LOSSES, Scaling, ratios
from jaxfit._outliers.median import threshold
from jaxfit._outliers.sampling import search, trials_for
from jaxfit._outliers.wrapped import Wrapped

_OUTLIERS, _RISK, _MOST_TRIALS = 0.4, 1e-6, 2000  # For the start.
_LARGEST_SAMPLE = 32  # Larger ones are slow to fit and seldom clean, so the start is then the plain fit.
_STEPS, _STEPS_UNCONVERGED = 2000, 5
_TOLERANCE = {np.float32: 1e-6, np.float64: 1e-11}  # Of the scale, for the last move of a row.


class State(NamedTuple):
    fit: Fit
    errors: Array
    """From which the fit's weights came."""
    scale: Array
    last: Array
    """The fit's own errors."""
    following: Array
    """The errors for the next weights."""
    steps: Array
    is_settled: Array
    is_busy: Array


def settle(wrapped: Wrapped, start: Fit | None, scale: Array | None, loss: str) -> tuple[State, Scaling]:
    """Reweight from the start. Not differentiable."""
    batch = batch_shape((wrapped, start, scale), wrapped.rank)
    present = wrapped.present()
    size = wrapped.blank(()).min_points
    is_valid = jnp.asarray(scale is None or (scale > 0) & (scale < jnp.inf))
    scaling = Scaling(
        None if scale is None else jnp.where(is_valid, scale.astype(float), 1),
        jnp.clip((size + 1) / present.sum(-1), 0.5, 1),
        *_roundings(wrapped),
    )
    is_valid &= start is None or has_values(start.status) | ~present.any(-1)

    def step(old: State, data: tuple[Wrapped, Scaling]) -> State:
        (wrapped, scaling), dtype = data, data[0].dtype
        scale = scaling.scale(old.following, wrapped.present())
        fit = wrapped.weighted(LOSSES[loss](ratios(old.following, scale)).astype(dtype)).run()
        errors = _errors(wrapped, scaling, fit).astype(dtype)
        noise = 16 * np.finfo(dtype).eps * errors + scaling.noise[..., None] * _gains(wrapped, fit)
        is_still = jnp.abs(errors - old.following) <= _TOLERANCE[dtype] * scale[..., None] + noise
        is_settled = (is_still | ~wrapped.present()).all(-1)
        if loss == "l1":  # It creeps along edges that are nearly flat, unless it has momentum.
            slow = errors * jnp.clip(divide(errors, old.last, 1.0), 0.5, 2) ** 0.9
        else:  # The median can flip between two rows for ever, unless the steps are shortened.
            slow = (errors + old.following) / 2
        most = jnp.where(fit.status == Status.NOT_CONVERGED.value, _STEPS_UNCONVERGED, _STEPS)
        is_busy = ~is_settled & has_values(fit.status) & (old.steps < most)
        following = jnp.where((old.steps > 20)[..., None], slow, errors)
        return select(
            old.is_busy,
            State(fit, old.following, scale, errors, following, old.steps + 1, is_settled, is_busy),
            old,
        )

    plain = jnp.full((*batch, wrapped.length), jnp.nan, wrapped.dtype)
    if start is not None:
        starts = [_errors(wrapped, scaling, start._opened())]
    elif size > _LARGEST_SAMPLE:
        starts = [plain]
    else:
        starts = [_least_median(wrapped, scaling, size)] + [plain] * (loss in ("tukey", "cauchy"))
    first = jnp.stack([jnp.broadcast_to(x.astype(wrapped.dtype), plain.shape) for x in starts])
    zero = jnp.zeros(first.shape[:-1], jnp.int32)
    state = State(wrapped.blank(zero.shape), first, zero + 1.0, first, first, zero, zero > 0, zero == 0)
    state = state._replace(scale=state.scale.astype(float))
    data = jax.tree.map(lambda x: x[None], (wrapped, scaling))
    found = iterate(step, lambda state: state.is_busy, state, data, wrapped.length)
    state = _better(jax.tree.map(lambda x: x[0], found), jax.tree.map(lambda x: x[-1], found), present)
    status = flag(state.fit.status, ~is_valid, Status.INVALID)
    return state._replace(fit=state.fit._replace(status=status)), scaling


def _roundings(wrapped: Wrapped) -> tuple[Array, Array]:
    """Of a typical row's finest coordinate, and of float64 arithmetic on its largest."""
    target = wrapped.data[-1]
    sizes, axes = jnp.abs(target.astype(wrapped.dtype)), range(wrapped.rank + 1, target.ndim)
    extremes = jnp.stack([sizes.min(axes), sizes.max(axes)])
    least, most = threshold(extremes, wrapped.present(), jnp.asarray(0.5), bits=0).astype(float)
    noise = jnp.maximum(256 * EPS * most, np.finfo(wrapped.dtype).tiny * 2.0**40)
    return jnp.maximum(resolution(target) * least, noise), noise


def _gains(wrapped: Wrapped, fit: Fit) -> Array:
    """One over the deviation of each row's distance, up to the scale."""
    return sqrt(jnp.where(wrapped.present(), wrapped.prior(), 0)) / wrapped.deviations(fit)


def _errors(wrapped: Wrapped, scaling: Scaling, fit: Fit, dtype: Any = None) -> Array:
    distances = jnp.maximum(wrapped.distances(fit, dtype), scaling.rounding[..., None])
    return jnp.where(distances < jnp.inf, distances, jnp.nan if dtype is None else 0) * _gains(wrapped, fit)


def _least_median(wrapped: Wrapped, scaling: Scaling, size: int) -> Array:
    """The errors from the best of enough hypotheses that one is all but sure to be free of outliers."""

    def measure(fit: Fit, wrapped: Wrapped, scaling: Scaling) -> tuple[Array, Array]:
        errors = _errors(wrapped, scaling, fit).astype(wrapped.dtype)
        count = wrapped.present().sum(-1)
        # A hypothesis passes through its sample, so those rows do not count toward the half.
        return errors, threshold(
            errors, wrapped.present(), jnp.minimum((count + size + 1) // 2 / count, 1), bits=4
        )

    def needed(_: Array, wrapped: Wrapped, scaling: Scaling) -> Array:
        count = wrapped.present().sum(-1)
        return trials_for(jnp.maximum(jnp.ceil((1 - _OUTLIERS) * count), size), count, size, _RISK)

    seed = jnp.zeros((1,) * wrapped.rank + (2,), jnp.uint32)
    return search(
        Wrapped(wrapped.args, wrapped.recipe.sketch()), size, seed, _MOST_TRIALS, measure, needed, scaling
    ).errors


def _better(sampled: State, plain: State, present: Array) -> State:
    """Of the ends from a sample and from the plain fit.

    A median is blind to a feature that a minority of rows make, such as a narrow peak. The plain fit sees it,
    and wins if it ends at much the same scale and drops fewer rows.
    """
    losses = [
        jnp.where(present, 1 - LOSSES["tukey"](ratios(x.last, sampled.scale)) ** 1.5, 0).sum(-1)
        for x in (sampled, plain)
    ]
    is_sound = [x.is_settled & (x.fit.status == Status.OK.value) for x in (sampled, plain)]
    wins = is_sound[1] & (plain.scale < 1.5 * sampled.scale) & (~is_sound[0] | (losses[1] < losses[0] - 0.01))
    return select(wins, plain, sampled)


def vary(
    state: State, scaling: Scaling, wrapped: Wrapped, scale: Array | None, loss: str
) -> tuple[State, Scaling]:
    """The state, with its derivatives. Its errors are a root of `errors - refitted(errors)`.

    A fit has few parameters, so that condition's Jacobian is the identity less a matrix of low rank, and a
    Krylov method inverts it in as many steps.
    """

    rank = max(20, state.fit.min_points + 2)

    def factors(errors: Array, wrapped: Wrapped, scaling: Scaling) -> Array:
        return LOSSES[loss](ratios(errors, scaling.scale(errors, wrapped.present())))

    def one(root: Array, wrapped: Wrapped, scaling: Scaling, refit: Callable) -> Array:
        def condition(errors: Array) -> Array:
            return errors - _errors(
                wrapped, scaling, refit(wrapped.weighted(factors(errors, wrapped, scaling))), float
            )

        def solve(jacobian: Callable, y: Array) -> Array:
            return gmres(jacobian, y, tol=1e-9, restart=rank, maxiter=5, solve_method="incremental")[0]

        return lax.custom_root(condition, root, lambda _, x: x, solve)

    refit = wrapped.weighted(LOSSES[loss](ratios(state.errors, state.scale)).astype(wrapped.dtype)).varied()
    if scale is not None:
        scaling = scaling._replace(given=known(scaling.given, scale.astype(float)))
    root = jnp.where(jnp.isfinite(state.errors), state.errors.astype(float), 0)
    errors = vectorized(one, wrapped.rank)(root, wrapped, scaling, refit)
    fit = refit(wrapped.weighted(factors(errors, wrapped, scaling)))._replace(status=state.fit.status)
    scale = known(state.scale, scaling.scale(errors, wrapped.present()))
    return state._replace(fit=fit, errors=errors, scale=scale), scaling
