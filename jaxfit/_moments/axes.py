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
from jaxfit._moments.centre import Source, Summed, moving_moments, summed
from jaxfit._moments.gram import Sums, weighted_sums
from jaxfit._moments.moments import source
from jaxfit._moments.summary import Summary
from jaxfit._moments.table import Table
from jaxfit._moments.triangle import from_covariance
from jaxfit._numerics.batches import expand
from jaxfit._numerics.derivatives import divide, known, sqrt
from jaxfit._numerics.double import EPS, power_of_two
from jaxfit._numerics.eigen import CLOSED_FORM, decouple, diagonal, eigh, symmetric
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.rules import Function
from jaxfit._numerics.svd import svd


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
        return point * (1 / self.unit) - self.mean * (1 / self.unit)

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
        status = self.status
        if not inside.all():
            status = flag(status, ~resolved[dim - 1, dim], Status.DEGENERATE)
        return known(self.frame, turn @ self.frame), covariance, status

    def principal(self) -> tuple[Array, Array]:
        """The axes and their variances as each of them moves."""
        turn, covariance = decouple(self.covariance, self.resolved())
        return known(self.frame, turn @ self.frame), diagonal(covariance)


def axes_kernel(*arguments: Argument) -> Callable[[Function], Kernel]:
    """Make a function of one set's `Axes` and these arguments into a kernel of points, weights and them."""

    def solve(points: Array, weights: Array | None, *_: Any, **__: Any) -> Axes:
        table = source(points, weights)
        return find_axes(summed(table), table)

    def decorate(fn: Function) -> Kernel:
        @functools.wraps(fn)
        def run(points: Array, weights: Array | None, *args: Any, **options: Any) -> Any:
            table = source(points, weights)
            last_step = _all_but_last_step(summed(table), table)  # It joins the loop of `fn`.
            return per_fit(lambda step, *args: fn(step(), *args, **options), table.rank, last_step, *args)

        def finish(axes: Axes, points: Array, weights: Array | None, *args: Any, **options: Any) -> Any:
            axes = vary_axes(axes, source(points, weights))
            return per_fit(functools.partial(fn, **options), axes.status.ndim, axes, *args)

        return Kernel(run, (POINTS, WEIGHTS, *arguments), (solve, finish))

    return decorate


def find_axes(found: Summed, table: Source) -> Axes:
    """The axes of each set of a batch, from its sums. `vary_axes` gives them derivatives."""
    return per_fit(lambda step: step(), table.rank, _all_but_last_step(found, table))


def _all_but_last_step(found: Summed, table: Source) -> Partial:
    rank = table.rank
    rows = table if isinstance(table, Table) and table.data.dtype == np.float64 else None
    eps = found.resolution if isinstance(table, Summary) else np.full((1,) * rank, resolution(table.data))
    judged = functools.partial(_judged, squared=rows is None)
    if table.width <= CLOSED_FORM:
        if rows is None:
            return Partial(lambda eps, found: judged(_by_closed_form(found), eps), eps, found)
        # Float64 has no wider type in which small variances survive beside large ones.
        rough = per_fit(_by_closed_form, rank, found)
        turned = rows.map(lambda axes, point: axes.frame @ axes.offset(point), rough)
        return Partial(
            lambda eps, *xs: judged(_refined(*xs), eps),
            eps,
            rough,
            weighted_sums(turned.weighed_against(rough.weight)),
        )
    rough, matrix = per_fit(_unsolved, rank, found)
    if rows is None:
        _, variances, frame = svd(matrix, symmetric=True)
    else:
        offsets = rows.map(Axes.offset, rough).weighed_against(rough.weight)
        triangle = from_covariance(offsets, matrix)
        _, deviations, frame = svd(jnp.where(expand(has_values(rough.status), triangle), triangle, 0))
        variances = jnp.where(expand(diagonal(matrix).sum(-1) > 0, deviations), deviations**2, 0)
    return Partial(judged, rough._replace(frame=frame, variances=variances), eps)


def _unsolved(found: Summed) -> tuple[Axes, Array]:
    """All but the frame, variances and blur, and the covariance in the unit that is chosen."""
    moments = found.centred()
    covariance, unset = moments.in_common_unit(), jnp.zeros(())
    size = power_of_two(sqrt(diagonal(covariance).sum()))
    unit = size * moments.scale.max()
    axes = Axes(moments.weight, moments.rows, moments.mean, unset, unset, unit, unset, moments.status)
    return axes, covariance * (1 / size) ** 2


def _by_closed_form(found: Summed) -> Axes:
    axes, covariance = _unsolved(found)
    variances, frame = eigh(covariance)
    return axes._replace(frame=frame, variances=variances)


def _refined(axes: Axes, sums: Sums) -> Axes:
    """Correct axes by the sums along them, in which no small variance is a difference of large ones."""
    shift, covariance = (jnp.where(has_values(axes.status), x, 0) for x in sums.mean_and_covariance())
    variances, turn = eigh(covariance)
    mean = axes.mean + shift @ axes.frame * axes.unit
    return axes._replace(mean=mean, frame=turn @ axes.frame, variances=variances)


def _judged(axes: Axes, eps: Any, squared: bool) -> Axes:
    """Set the blur, for data of resolution `eps`, and the signs."""
    variances = jnp.maximum(axes.variances, 0)
    deviations = jnp.sqrt(variances)
    longest = deviations[0]
    # The SVD finds each deviation to about EPS. A covariance gives only their squares to that.
    loss = divide(longest, deviations + EPS**0.5 * longest) if squared else jnp.ones(len(variances))
    error = 8 * EPS * longest * loss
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


def vary_axes(axes: Axes, table: Source) -> Axes:
    """The axes, with the derivatives of their weight, mean and covariance."""

    def pair(axes: Axes, point: Array) -> tuple[Array, Array]:
        row = jnp.append(1, axes.frame @ axes.offset(point))
        return row, row

    def moved(axes: Axes, products: Array) -> tuple[Array, Array, Array]:
        weight, shift, covariance = moving_moments(products, axes.covariance)
        return axes.weight * weight, axes.mean + shift @ axes.frame * axes.unit, covariance

    products = table.mean_outer(pair, axes, axes.weight, axes.status)
    weight, mean, moving = per_fit(moved, table.rank, axes, products)
    return axes._replace(weight=weight, mean=mean, moving=moving)
