"""The principal axes of weighted points, on which every flat orthogonal fit is built."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxfit._interface.inputs import resolution
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._kernel import POINTS, WEIGHTS, Argument, Kernel
from jaxfit._moments.centre import Centred, Summed, power_of_two, summed
from jaxfit._moments.gram import Sums, weighted_sums
from jaxfit._numerics.batches import CHUNK, fold_rows, in_chunks
from jaxfit._numerics.derivatives import divide, known
from jaxfit._numerics.eigen import CLOSED_FORM, decouple, diagonal, eigh, symmetric
from jaxfit._numerics.loops import per_fit, per_row, sum_rows
from jaxfit._numerics.rules import Function

EPS = float(np.finfo(np.float64).eps)


class Axes(NamedTuple):
    """One point set in its own frame. Derivatives hold that frame and its `unit` fixed."""

    weight: Array
    rows: Array
    mean: Array
    frame: Array
    """The principal axes as rows, from the longest to the shortest."""
    variances: Array
    """Along the axes, in units of `unit**2`."""
    unit: Array
    """A power of two near the size of the set."""
    blur: Array
    """For each axis, how far rounding may have moved its standard deviation, in `unit`s."""
    status: Array
    moving: Array | None = None
    """Under differentiation, a matrix whose derivatives are those of the covariance in the frame."""

    @property
    def covariance(self) -> Array:
        """In the frame, in units of `unit**2`. Its value is diagonal, and its derivative is not."""
        value = self.variances * np.eye(len(self.mean))
        return value if self.moving is None else known(value, self.moving)

    def offset(self, point: Array) -> Array:
        """A point less the mean, in `unit`s."""
        return point.astype(float) * (1 / self.unit) - self.mean * (1 / self.unit)

    def share(self, weight: Array | None) -> Array:
        """A point's part of the total weight."""
        return jnp.asarray(1 if weight is None else weight, float) * divide(1, self.weight)

    def resolved(self) -> Array:
        """For each pair of axes, whether the data can tell them apart."""
        deviations = jnp.sqrt(self.variances)
        return symmetric(deviations[:, None] - deviations > self.blur[:, None] + self.blur)

    def split(self, dim: int) -> tuple[Array, Array, Array]:
        """The frame and covariance as they move with the best subspace of `dim` axes, and its status.

        Within the subspace and within its complement the axes do not turn, so ties there are harmless.
        """
        inside, resolved = np.arange(len(self.mean)) < dim, self.resolved()
        turn, covariance = decouple(self.covariance, jnp.where(inside[:, None] != inside, resolved, False))
        status = (
            self.status if inside.all() else flag(self.status, ~resolved[dim - 1, dim], Status.DEGENERATE)
        )
        return known(self.frame, turn @ self.frame), covariance, status

    def principal(self) -> tuple[Array, Array]:
        """The axes and their variances as each of them moves."""
        turn, covariance = decouple(self.covariance, self.resolved())
        return known(self.frame, turn @ self.frame), diagonal(covariance)


def axes_kernel(*arguments: Argument) -> Callable[[Function], Kernel]:
    """Make a function of one set's `Axes` and these arguments into a kernel of points, weights and them."""

    def solve(points: Array, weights: Array | None, *_: Any, **__: Any) -> Axes:
        return find_axes(summed([points], weights), points, weights)

    def decorate(fn: Function) -> Kernel:
        @functools.wraps(fn)
        def run(points: Array, weights: Array | None, *args: Any, **options: Any) -> Any:
            last_step = _all_but_last_step(
                summed([points], weights), points, weights
            )  # It joins the loop of `fn`.
            return per_fit(
                lambda step, *args: fn(step(), *args, **options), points.ndim - 2, last_step, *args
            )

        def finish(axes: Axes, points: Array, weights: Array | None, *args: Any, **options: Any) -> Any:
            return per_fit(
                functools.partial(fn, **options), points.ndim - 2, vary_axes(axes, points, weights), *args
            )

        return Kernel(run, (POINTS, WEIGHTS, *arguments), (solve, finish))

    return decorate


def find_axes(found: Summed, points: Array, weights: Array | None) -> Axes:
    """The axes of each set of a batch, from its sums. `vary_axes` gives them derivatives."""
    return per_fit(lambda step: step(), points.ndim - 2, _all_but_last_step(found, points, weights))


def _all_but_last_step(found: Summed, points: Array, weights: Array | None) -> Partial:
    rank, order, eps = points.ndim - 2, points.shape[-1], resolution(points)
    if points.dtype != np.float64:
        return Partial(lambda found: _judged(_of_moments(found.centred()), eps, squared=True), found)
    # Float64 has no wider type in which small variances survive beside large ones.
    rough = per_fit(lambda found: _of_moments(found.centred(), order <= CLOSED_FORM), rank, found)
    if order > CLOSED_FORM:
        return Partial(lambda axes: axes, in_chunks(_by_svd, (rough, points, weights), rank))
    shares = weights if weights is None else per_row(Axes.share, rank, rough, weights)
    sums = weighted_sums(
        lambda axes, point: axes.frame @ axes.offset(point), order, rank, rough, points, shares
    )
    return Partial(_refined, rough, sums)


def _of_moments(moments: Centred, solve: bool = True) -> Axes:
    covariance, unset = moments.in_common_unit(), jnp.zeros_like(moments.mean)
    trace, largest = diagonal(covariance).sum(), moments.scale.max()
    size = jnp.where(trace > 0, power_of_two(jnp.sqrt(trace)), 1)
    variances, frame = eigh(covariance * (1 / size) ** 2) if solve else (unset, covariance)
    return Axes(
        moments.weight, moments.rows, moments.mean, frame, variances, size * largest, unset, moments.status
    )


def _refined(axes: Axes, sums: Sums) -> Axes:
    """Correct axes by the sums along them, in which no small variance is a difference of large ones."""
    shift, covariance = (jnp.where(has_values(axes.status), x, 0) for x in sums.mean_and_covariance())
    variances, turn = eigh(covariance)
    mean = axes.mean + shift @ axes.frame * axes.unit
    return _judged(axes._replace(mean=mean, frame=turn @ axes.frame, variances=variances), EPS, squared=False)


def _by_svd(axes: Axes, points: Array, weights: Array | None) -> Axes:
    """The SVD of the centred points, through the triangle of their QR factorisation."""
    rank, order = points.ndim - 2, points.shape[-1] + 1

    def row(axes: Axes, point: Array, weight: Array) -> Array:
        share = axes.share(weight)  # A leading one takes up the error of the mean.
        return jnp.where(share > 0, jnp.sqrt(share) * jnp.append(1, axes.offset(point)), 0)

    def absorb(triangle: Array, points: Array, weights: Array) -> Array:
        return jnp.linalg.qr(
            jnp.concatenate([per_row(row, rank, axes, points, weights), triangle], -2), mode="r"
        )

    def finish(axes: Axes, triangle: Array) -> Axes:
        _, deviations, frame = jnp.linalg.svd(triangle[1:, 1:])
        mean = axes.mean + divide(triangle[0, 1:], triangle[0, 0]) * axes.unit
        return _judged(axes._replace(mean=mean, frame=frame, variances=deviations**2), EPS, squared=False)

    empty = jnp.zeros((*axes.status.shape, order, order))
    return per_fit(
        finish, rank, axes, fold_rows(absorb, empty, rank, points, weights, max(CHUNK // order, order))
    )


def _judged(axes: Axes, eps: float, squared: bool) -> Axes:
    """Set the blur, for data of resolution `eps`, and the signs."""
    variances = jnp.maximum(axes.variances, 0)
    deviations = jnp.sqrt(variances)
    longest = deviations[0]
    # The SVD finds each deviation to about EPS. A covariance gives only their squares to that.
    error = (
        8
        * EPS
        * longest
        * (divide(longest, deviations + EPS**0.5 * longest) if squared else jnp.ones(len(variances)))
    )
    rounding = 2 * eps * longest + jnp.abs(axes.frame) @ jnp.abs(axes.mean * (eps / 2 / axes.unit))
    steps = deviations[:-1] - deviations[1:]
    gaps = jnp.minimum(jnp.append(jnp.inf, steps), jnp.append(steps, jnp.inf))
    frame = positive(axes.frame, jnp.minimum(divide(error, gaps, 1.0), 1e-9))
    return axes._replace(
        frame=frame, variances=variances, blur=rounding + error * (1 + jnp.sqrt(axes.rows) / 8)
    )


def positive(vectors: Array, error: Array) -> Array:
    """Rows whose trailing components within `error` of zero are zero, and whose last other is positive."""
    place = np.arange(1.0, vectors.shape[-1] + 1)
    last = jnp.where(jnp.abs(vectors) > error[..., None], place, 0).max(-1, keepdims=True)
    negative = ((place == last) & (vectors < 0)).any(-1, keepdims=True)
    signed = jnp.where(negative, 0 - vectors, vectors)
    return known(jnp.where(place > last, 0, signed), signed)


def vary_axes(axes: Axes, points: Array, weights: Array | None) -> Axes:
    """The axes, with the derivatives of their weight, mean and covariance."""

    def terms(axes: Axes, point: Array, weight: Array | None) -> tuple[Array, Array, Array]:
        offset, keep = axes.offset(point), has_values(axes.status)
        if weight is not None:  # A point of zero weight keeps its place, for the derivative in that weight.
            keep &= offset @ offset < jnp.inf
        y, share = axes.frame @ jnp.where(keep, offset, 0), jnp.where(keep, axes.share(weight), 0)
        return share, share * y, symmetric(jnp.outer(share * y, y))

    def moved(axes: Axes, weight: Array, first: Array, second: Array) -> tuple[Array, Array, Array]:
        weight = known(1, weight)
        shift = known(0, first) / weight
        covariance = known(axes.covariance, second) / weight - jnp.outer(shift, shift)
        return axes.weight * weight, axes.mean + shift @ axes.frame * axes.unit, covariance

    rank = axes.status.ndim
    weight, mean, moving = per_fit(moved, rank, axes, *sum_rows(terms, rank, axes, points, weights))
    return axes._replace(weight=weight, mean=mean, moving=moving)
