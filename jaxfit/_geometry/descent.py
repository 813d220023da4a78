"""Gradient descent on the loss of a line, with any optax optimiser."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._geometry.line import LineFit, line_fields, variance_across
from jaxfit._interface.inputs import as_array, as_count, resolution
from jaxfit._interface.status import Status, flag
from jaxfit._kernel import CAPTURED, POINTS, WEIGHTS, Argument, staged
from jaxfit._moments.axes import Axes, find_axes, positive, vary_axes
from jaxfit._moments.centre import Summed, summed
from jaxfit._moments.moments import Moments, as_points_or_moments, source
from jaxfit._numerics.batches import vectorized
from jaxfit._numerics.closures import Traced, trace
from jaxfit._numerics.derivatives import divide, implicit, known
from jaxfit._numerics.double import EPS
from jaxfit._numerics.loops import per_fit, per_row

_TOLERANCE = 1e-4
_trace_once = functools.lru_cache(trace)
_NEWTON_STEP = optax.sgd(1.0)  # At the minimum, the scaled loss has the identity for its Hessian.


class LineDescent(LineFit):
    """The best line that a descent met. Its `centroid` is that of the points, projected onto the line."""

    gap: Array
    """How far `mse` is above its minimum: `D - (D1 - R)`."""
    history: Array
    """`D` after each step, `(..., steps)`. Like `path`, it is a record, and has no derivative."""
    path: Array
    """`(r, theta)` at the start and after each step, `(..., steps + 1, 2)`, with `theta` not wrapped."""


def descend_line(
    points: ArrayLike | Moments,
    weights: ArrayLike | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    start: tuple[ArrayLike, ArrayLike] | None = None,
    steps: int = 100,
) -> LineDescent:
    """Minimise `line_mse` by gradient descent, with an optimiser state for each set.

    The steps use only the moments of the points. The optimiser sees `D / (4 R)` as a function of
    `{"r", "theta"}`, with `r` taken from the centroid in units of `sqrt(2 R)`. No curvature then exceeds
    one, so a learning rate means the same at every offset, scale and shape of the data.

    The status is `NOT_CONVERGED` unless `gap` is within 1e-4 of `D1 - R`, or within the data's rounding.

    Args:
        points: `(..., n, 2)`, or their `Moments`.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        optimizer: by default `optax.sgd(1.0)`. A new learning rate compiles anew.
        start: `(r, theta)`, each `(...)`. By default, the better of the horizontal and the vertical line
            through the centroid.
        steps: how many steps to take.

    >>> descent = jaxfit.descend_line([[0, 1], [1, 3], [2, 4]], optimizer=optax.lbfgs(), steps=20)
    >>> print(f"{descent.mse:.5f} {descent.ok}")
    0.01679 True
    """
    points, weights, _ = as_points_or_moments(points, weights, dim=2)
    optimizer = _NEWTON_STEP if optimizer is None else optimizer
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer is {optimizer!r}, but must be an optax optimiser, such as optax.adam(0.1)"
        )
    if start is not None and not (isinstance(start, tuple | list) and len(start) == 2):
        raise TypeError(f"start is a {type(start).__name__}, but must be a pair (r, theta)")
    setting = optimizer, as_count("steps", steps, 1)
    descend, captured = (_trace_once if optimizer is _NEWTON_STEP else trace)(_descend, setting, (2,), (2,))
    start = start and (as_array("start", start[0]), as_array("start", start[1]))
    return _descend_line(points, weights, start, captured, descend=descend)


def _descend(setting: tuple[optax.GradientTransformation, int], d2_d3: Array, start: Array) -> Array:
    """The scaled `(r, theta)` at the start and after each step, given `(D2, D3) / R`."""
    optimizer, steps = optax.with_extra_args_support(setting[0]), setting[1]

    def loss(line: dict[str, Array]) -> Array:  # (D - D1) / (4 R)
        angle = 2 * line["theta"]
        return (d2_d3[0] * jnp.cos(angle) + d2_d3[1] * jnp.sin(angle)) / 4 + line["r"] ** 2 / 2

    def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], Array]:
        line, state = carry
        value, grad = jax.value_and_grad(loss)(line)
        update, state = optimizer.update(grad, state, line, value=value, grad=grad, value_fn=loss)
        line = optax.apply_updates(line, update)
        return (line, state), jnp.array([line["r"], line["theta"]])

    line = {"r": start[0], "theta": start[1]}
    return jnp.vstack([start, lax.scan(step, (line, optimizer.init(line)), length=steps)[1]])


class _Solution(NamedTuple):
    axes: Axes
    shift: Array
    """The distance of the best line from the centroid."""
    theta: Array
    gap: Array
    """In the axes' unit."""
    history: Array
    path: Array


def _normal(theta: Array) -> Array:
    return jnp.array([jnp.cos(theta), jnp.sin(theta)])


def _scaled_problem(found: Summed, start: tuple[Array, Array] | None) -> tuple[Array, Array, Array]:
    """`(D2, D3) / R`, the scaled start, and the unit of `r`."""
    moments = found.centred()
    (xx, xy), (_, yy) = moments.in_common_unit()
    size = jnp.hypot((xx - yy) / 2, xy)
    length = jnp.sqrt(2 * jnp.where(size > 0, size, jnp.where(xx > 0, xx, 1))) * moments.scale.max()
    if start is None:
        first = jnp.array([0, jnp.where(xx < yy, 0, np.pi / 2)])
    else:
        r, theta = (x.astype(float) for x in start)
        first = jnp.array([(r - moments.mean @ _normal(theta)) / length, theta])
    return divide(jnp.array([(xx - yy) / 2, xy]), size), first, length


def _solve(
    points: Array, weights: Array | None, start: Any, captured: list[Array], descend: Traced
) -> _Solution:
    table = source(points, weights)
    rank, found = table.rank, summed(table)
    d2_d3, first, length = per_fit(_scaled_problem, rank, found, start)
    scaled = vectorized(descend, rank)(captured, d2_d3, first)
    axes = find_axes(found, table)  # The closed form only marks the steps that were taken.

    def mark(shared: tuple[Axes, Array], line: Array) -> tuple[Array, ...]:
        (axes, length), normal = shared, _normal(line[1])
        shift = line[0] * length
        along, across = axes.variances
        gap = (along - across) * (axes.frame[0] @ normal) ** 2 + (shift / axes.unit) ** 2
        loss, place = (across + gap) * axes.unit * axes.unit, jnp.array([shift + axes.mean @ normal, line[1]])
        return shift, line[1], jnp.where(gap >= 0, gap, jnp.inf), loss, place

    shifts, thetas, gaps, losses, path = per_row(mark, rank, (axes, length), scaled)
    best = gaps.argmin(-1, keepdims=True)
    shift, theta, gap = (
        jnp.nan_to_num(jnp.take_along_axis(x, best, -1)[..., 0], posinf=0, neginf=0)
        for x in (shifts, thetas, gaps)
    )
    status = flag(axes.status, ~jnp.isfinite(first).all(-1), Status.INVALID)
    eps = resolution(points) if found.resolution is None else found.resolution
    floor = jnp.maximum(eps, 64 * EPS) ** 2 * axes.variances[..., 0]
    is_found = gaps.min(-1) <= _TOLERANCE * axes.variances[..., 1] + floor
    status = flag(status, ~is_found, Status.NOT_CONVERGED)
    return _Solution(axes._replace(status=status), shift, theta, gap, losses[..., 1:], path)


def _vary(solution: _Solution, points: Array, weights: Array | None, *_: Any, **__: Any) -> _Solution:
    def turning(axes: Axes, theta: Array) -> Array:
        slope = jax.grad(lambda theta: variance_across(axes, _normal(theta)))
        along, across = lax.stop_gradient(axes.frame @ _normal(theta))
        curvature = 2 * (axes.variances[0] - axes.variances[1]) * (across**2 - along**2)
        return implicit(slope, theta, lambda y: divide(y, jnp.where(axes.resolved()[0, 1], curvature, 0)))

    axes = vary_axes(solution.axes, source(points, weights))
    return solution._replace(axes=axes, theta=per_fit(turning, axes.status.ndim, axes, solution.theta))


def _finish(solution: _Solution, *_: Any, **__: Any) -> LineDescent:
    def line(axes: Axes, shift: Array, theta: Array, gap: Array) -> dict[str, Any]:
        (_, covariance, status), normal = axes.split(1), _normal(theta)
        loss = known(axes.variances[1] + gap, variance_across(axes, normal))
        axes = axes._replace(mean=axes.mean + shift * normal)
        fields = line_fields(axes, positive(jnp.array([normal[1], -normal[0]]), jnp.array(4 * EPS)), loss)
        return fields | {"status": status, "gap": known(gap, loss - covariance[1, 1]) * axes.unit * axes.unit}

    fields = per_fit(line, solution.gap.ndim, *solution[:4])
    return LineDescent(history=solution.history, path=solution.path, **fields)


_descend_line = staged(_solve, _vary, _finish, POINTS, WEIGHTS, Argument("start", 0, False), CAPTURED)
