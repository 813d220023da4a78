"""The Levenberg-Marquardt method, with a damping and an end of its own for each fit.

Each step is one pass over the rows, at a trial point. A trial that gains too little gets a second chance:
one more Gauss-Newton step on the same damped problem. That brings it back to the floor of a curved valley,
as geodesic acceleration does, and costs the easy fits nothing.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._interface.status import Status, flag, has_values
from jaxfit._iterative.objective import Linearised, Objective
from jaxfit._numerics.batches import batch_shape
from jaxfit._numerics.derivatives import divide, is_finite
from jaxfit._numerics.double import EPS
from jaxfit._numerics.eigen import diagonal, symmetric
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.queues import iterate
from jaxfit._numerics.triangular import cholesky, over_triangle, under_triangle

Bounds = tuple[Array, Array] | None

_SHIFT = 2.0**-44  # Of the diagonal of a normal matrix, to outweigh its rounding.
_SLOW = 30  # Steps, after which parameters may move by ratios.


class Settings(NamedTuple):
    steps: int
    is_wide: bool
    """Whether the answer is wanted to float64's precision."""
    damping: float = 1e-3
    """At the start."""
    reach: float = 0.0
    """The size that a parameter has in effect when its value is zero."""
    whitens: bool = False
    """Whether to sum in a basis that made the last Jacobian orthonormal. Like Cholesky QR, that keeps the
    condition number from being squared."""

    @property
    def floor(self) -> float:
        """The least damping. A direction in which it matters is not determined."""
        return 1e-24 if self.whitens else _SHIFT


class Minimum(NamedTuple):
    params: Array
    cost: Array
    root: Array
    """`P`, with `P Pt` the inverse of the normal matrix. A parameter on its bound has a zero row."""
    free: Array
    """One for each parameter that no bound holds."""
    steps: Array
    status: Array


class _Point(NamedTuple):
    params: Array
    cost: Array
    gradient: Array
    normal: Array
    squares: Array
    size: Array
    basis: Array | None

    def free(self, bounds: Bounds) -> Array:
        if bounds is None:
            return jnp.ones(len(self.params))
        is_pressed_down = (self.params <= bounds[0]) & (self.gradient >= 0)
        is_pressed_up = (self.params >= bounds[1]) & (self.gradient <= 0)
        return jnp.where(is_pressed_down | is_pressed_up, 0.0, 1.0)

    def triangle(self, damping: Array, free: Array) -> Array:
        """Cholesky's factor of the damped normal matrix of the free parameters."""
        eye, damping = np.eye(len(free)), damping + (self.squares == 0) + (1 - free)
        normal = symmetric(self.normal) * jnp.outer(free, free)
        if self.basis is None:
            return cholesky(normal + damping * eye)
        basis = jnp.triu(self.basis)
        return cholesky(symmetric(normal * (1 + _SHIFT * eye) + (basis.T * damping) @ basis))

    def root(self, floor: float, free: Array) -> Array:
        basis = jnp.eye(len(free)) if self.basis is None else jnp.triu(self.basis)
        return over_triangle(basis * free, self.triangle(floor * self.squares, free))

    def newton(self, floor: float, free: Array) -> Array:
        """The Gauss-Newton step, in the basis of the root. Its square is the gain that it promises."""
        return -over_triangle(self.gradient * free, self.triangle(floor * self.squares, free))


class _Search(NamedTuple):
    best: _Point
    promise: Array
    """The gain of the undamped step from the best point."""
    trial: Array
    basis: Array | None
    """For the sums at the trial point."""
    stride: Array
    """The step to the trial point, to first order."""
    gain: Array
    """That is expected of the trial."""
    metric: Array
    """The squared scale of each parameter: that of its column, or of what the column lately was."""
    damping: Array
    growth: Array
    is_second: Array
    steps: Array
    """-2 at the start, and -1 if that has been nudged."""
    status: Array
    is_busy: Array


class _Verdict(NamedTuple):
    """On a trial point."""

    is_taken: Array
    is_second: Array
    """Whether it gets a second chance."""
    change: Array
    """The factor of the damping."""
    status: Array


def minimise(objective: Objective, start: Array, settings: Settings, bounds: Bounds = None) -> Minimum:
    """Descend from `start`, for each fit that has values. Not differentiable."""

    def step(search: _Search, data: tuple) -> _Search:
        objective, *fixed = data
        sums = objective.linearised(search.trial, search.basis)
        return per_fit(functools.partial(_advanced, settings=settings), objective.rank, search, sums, *fixed)

    data = objective, start, bounds
    batch, order = batch_shape(data, objective.rank), start.shape[-1]
    zero, one, zeros = jnp.zeros(batch), jnp.ones(batch), jnp.zeros((*batch, order))
    eye = zeros[..., None] + np.eye(order)
    start, basis = zeros + _clipped(start, bounds), eye if settings.whitens else None
    status = jnp.broadcast_to(objective.status, batch)
    search = _Search(
        best=_Point(start, one * jnp.inf, zeros, eye, zeros, zero, basis),
        promise=one * jnp.inf,
        trial=start,
        basis=basis,
        stride=zeros,
        gain=zero,
        metric=zeros,
        damping=one * settings.damping,
        growth=4 * one,
        is_second=zero > 0,
        steps=jnp.full(batch, -2, jnp.int32),
        status=flag(status, True, Status.NOT_CONVERGED),
        is_busy=has_values(status),
    )
    search = iterate(step, lambda search: search.is_busy, search, data, objective.length)
    return per_fit(functools.partial(_finished, settings=settings), objective.rank, search, bounds)


def _advanced(old: _Search, sums: Linearised, start: Array, bounds: Bounds, settings: Settings) -> _Search:
    """Judge the trial point, and propose the next."""
    trial = _Point(old.trial, *sums, old.basis)
    newton = trial.newton(settings.floor, trial.free(bounds))
    promise = newton @ newton
    verdict = _judged(old, trial, promise, bounds, settings)
    is_taken, is_second = verdict.is_taken, verdict.is_second

    best = _either(is_taken, trial, old.best)
    damping = jnp.maximum(old.damping * verdict.change, settings.floor)
    metric = jnp.where(is_taken, jnp.maximum(old.metric / 2, trial.squares), old.metric)
    source = _either(is_second, trial, best)
    following, gain = _proposal(source, jnp.where(is_second, old.stride, 0), damping * metric, bounds)
    stride = following - source.params
    if settings.reach == 0:
        following = jnp.where(
            old.steps > _SLOW, _by_ratios(source.params, following, start, bounds), following
        )
    basis = old.basis
    if basis is not None:  # A parameter on its bound keeps a column to itself, so that it can be held.
        basis = jnp.where(is_taken, trial.root(settings.floor, trial.free(bounds)), basis)
        alone = _on_bound(following, bounds) | (diagonal(basis) == 0)
        basis = jnp.where(alone[:, None] | alone, np.eye(len(alone)), basis)

    steps = jnp.maximum(old.steps + 1, 0)
    is_open = verdict.status == Status.NOT_CONVERGED.value
    new = _Search(
        best=best,
        promise=jnp.where(is_taken, promise, old.promise),
        trial=following,
        basis=basis,
        stride=stride,
        gain=jnp.where(is_second, old.gain, gain),
        metric=metric,
        damping=damping,
        growth=jnp.where(is_taken, 4, old.growth * jnp.where(is_second, 1, 2)),
        is_second=is_second,
        steps=steps,
        status=verdict.status,
        is_busy=is_open & (steps < settings.steps) & (damping < 1e30),
    )
    nudge = jnp.where(old.is_busy & (old.steps == -2) & (settings.steps > 0), _nudge(trial), 0)
    is_nudged = (nudge != 0).any()
    old = old._replace(trial=_clipped(old.trial + nudge, bounds), steps=old.steps + is_nudged)
    new = _either(old.is_busy & ~is_nudged, new, old)
    return new._replace(best=new.best._replace(normal=symmetric(new.best.normal)))


def _judged(old: _Search, trial: _Point, promise: Array, bounds: Bounds, settings: Settings) -> _Verdict:
    best, is_first = old.best, old.steps < 0
    is_sane = is_finite(trial.cost + promise + trial.squares.sum()) & ~_is_stranded(best, trial, bounds)

    # Close to the minimum, rounding hides the change in the cost, but not that in the promise.
    blur = 16 * EPS * (best.cost + jnp.sqrt(best.cost * _size(best, settings)))
    is_close = ~is_first & (old.promise <= 1e-11 * best.cost + 64 * blur)
    fall = best.cost - trial.cost + blur
    is_good = is_first | jnp.where(is_close, (promise < old.promise) & (fall >= 0), fall > old.gain / 4)
    is_taken = is_sane & (is_good | old.is_second & (fall > 1e-4 * old.gain)) & (old.gain >= 0)
    is_second = is_sane & ~is_taken & ~old.is_second & ~is_close & (old.gain > 0)
    change = jnp.where(is_first | is_second, 1, jnp.where(is_taken, jnp.where(is_good, 0.2, 2), old.growth))

    # One last step is taken unchecked. It shrinks the error about as much as the one before.
    left = promise * jnp.clip(divide(promise, jnp.where(is_first, 0, old.promise), 1.0), 1e-3, 1)
    tolerance = (1e-13 if settings.is_wide else 6e-8) ** 2 * trial.cost
    is_found = is_taken & ((left <= tolerance) | (promise <= (4 * EPS) ** 2 * _size(trial, settings)))
    is_found |= is_close & ~is_taken & (old.gain <= old.promise / 64)
    if settings.whitens:  # The basis needs passes to settle.
        is_found &= old.steps >= 1
    status = flag(jnp.where(is_found, 0, old.status), is_first & ~is_sane, Status.INVALID)
    return _Verdict(is_taken, is_second, change, status)


def _is_stranded(best: _Point, trial: _Point, bounds: Bounds) -> Array:
    """Whether a column all but vanishes, so that its parameter is on a plateau that it could never leave.

    That is allowed where a bound holds the parameter, or where any bound has just been reached.
    """
    held = _on_bound(trial.params, bounds)
    vanishes = (trial.squares < 1e-3 * best.squares) & ~held
    return vanishes.any() & ~(held & (trial.params != best.params)).any()


def _nudge(start: _Point) -> Array:
    """Symmetric data can balance a parameter on a ridge of the cost, where no step would ever move it."""
    is_balanced = start.gradient**2 < 1e-14 * start.squares * start.cost
    return jnp.where(is_balanced, 1e-3 * jnp.sqrt(start.cost / start.squares), 0)


def _by_ratios(source: Array, end: Array, start: Array, bounds: Bounds) -> Array:
    """A parameter that has moved by decades, such as the height of a peak, goes on along its logarithm."""
    ratio, drift = divide(end - source, source), jnp.abs(divide(source, start, 1.0))
    has_drifted = ((drift < 1e-4) | (drift > 1e4)) & (jnp.abs(ratio) < 5) & (source != 0)
    return jnp.where(has_drifted, _clipped(source * _exp(ratio), bounds), end)


def _proposal(point: _Point, stride: Array, damping: Array, bounds: Bounds) -> tuple[Array, Array]:
    """A step `d` on `cost + damping . (stride + d)**2`: where it ends, and what it should gain."""
    free, pull = point.free(bounds), damping * stride
    basis = jnp.eye(len(free)) if point.basis is None else jnp.triu(point.basis)
    triangle = point.triangle(damping, free)
    halfway = over_triangle((point.gradient + pull @ basis) * free, triangle)
    step = -under_triangle(triangle, halfway)
    end = _clipped(point.params + basis @ step, bounds)
    if bounds is not None:
        is_whole = (end == point.params + basis @ step).all()
        step = jnp.where(is_whole, step, under_triangle(basis, end - point.params))
    return end, -step @ (2 * point.gradient + symmetric(point.normal) @ step)


def _finished(search: _Search, bounds: Bounds, settings: Settings) -> Minimum:
    best, alive = search.best, has_values(search.status)
    free = best.free(bounds)
    root, newton = best.root(settings.floor, free), best.newton(settings.floor, free)
    inflation = (best.squares * diagonal(root @ root.T)).sum()
    is_loose = (inflation * settings.floor > 0.1) | ((best.squares == 0) & (free > 0)).any()
    status = flag(search.status, is_loose, Status.DEGENERATE)
    newton = jnp.where((status == Status.OK.value) & (settings.steps > 0), newton, 0)
    params = _clipped(best.params + root @ newton, bounds)
    cost = jnp.maximum(best.cost - newton @ newton, 0)
    # Derivatives leave out what is not determined.
    found = Minimum(
        params, cost, jnp.where(is_loose, best.root(1e-6, free), root), free, search.steps, status
    )
    return jax.tree.map(lambda x: jnp.where(alive, x, 0), found)._replace(status=status)


def _exp(x: Array) -> Array:
    """Roughly, for `abs(x) < 5`. XLA's own would keep the whole step from being vectorised."""
    s = x / 16
    return (1 + s * (1 + s * (1 / 2 + s / 6))) ** 16


def _size(point: _Point, settings: Settings) -> Array:
    """The squared size of the terms that cancel in an error."""
    return point.size + point.squares @ (jnp.abs(point.params) + settings.reach) ** 2


def _clipped(params: Array, bounds: Bounds) -> Array:
    return params if bounds is None else jnp.minimum(jnp.maximum(params, bounds[0]), bounds[1])


def _on_bound(params: Array, bounds: Bounds) -> Array:
    return jnp.zeros(len(params), bool) if bounds is None else (params <= bounds[0]) | (params >= bounds[1])


def _either(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)
