"""The weighted moment pass.

Sums are taken in float64 about an origin among the points, so an offset of the data cancels nothing.
The rare sets for which that origin is poor, or whose squares leave the range of float64, go again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._interface.status import Status, flag, has_values
from jaxfit._moments.gram import Sums, weighted_sums
from jaxfit._numerics.batches import batch_shape, redo
from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.eigen import diagonal
from jaxfit._numerics.loops import per_fit, sum_rows

Table = Sequence[Array]
"""Arrays `(..., n, k)` or `(..., n)` that stand side by side as `d` columns. The first is a matrix."""

_FAR = 16  # A set goes again if the squared distance from its origin to its mean exceeds so many variances.
_TINY = 256  # For so few rows in all, the careful way costs less than a test for it.
_RANGE = 2.0**300  # Within this factor of one, squares and their ratios are safe.


class Centred(NamedTuple):
    """The moments of one set of weighted rows. All are finite, and those of a failed set are zero."""

    weight: Array
    rows: Array
    mean: Array
    covariance: Array
    """In units of `outer(scale, scale)`."""
    scale: Array
    """A power of two for each column: one, unless its squares would leave the range of float64."""
    status: Array

    def in_common_unit(self) -> Array:
        """The covariance in units of the square of the largest scale."""
        ratios = self.scale / self.scale.max()
        return self.covariance * jnp.outer(ratios, ratios)


class Summed(NamedTuple):
    """The sums of `x / scale - origin`, with weights `w / weight_scale`."""

    sums: Sums
    origin: Array
    scale: Array | None = None
    weight_scale: Array | None = None

    def centred(self) -> Centred:
        """The moments of one set."""
        weight, count, _, second = self.sums
        valid = jnp.isfinite(weight + diagonal(second).sum()) & (count >= 0)
        status = flag(flag(jnp.int32(0), count == 0, Status.EMPTY), ~valid, Status.INVALID)
        scale = jnp.ones_like(self.origin) if self.scale is None else self.scale
        shift, covariance = self.sums.mean_and_covariance()
        weight = weight if self.weight_scale is None else weight * self.weight_scale
        moments = weight, count, (self.origin + shift) * scale, covariance
        weight, count, mean, covariance = (jnp.where(has_values(status), x, 0) for x in moments)
        return Centred(weight, count, mean, covariance, scale, status)


def join(row: Table) -> Array:
    """One row of a table, in float64."""
    return jnp.hstack([x.astype(float) for x in row])


def summed(table: Table, weights: Array | None) -> Summed:
    """Sum the rows of each set of a batch."""
    rank, length = table[0].ndim - 2, table[0].shape[-2]
    has_float64 = any(x.dtype == np.float64 for x in jax.tree.leaves((table, weights)))
    careful = _rescaled if has_float64 else _about_mean
    if math.prod(batch_shape((table, weights), rank + 1)) <= _TINY:
        return careful(table, weights)
    probes = np.linspace(0, length - 1, min(length, 4)).astype(int)
    rows = [
        jax.tree.map(lambda x, i=i: lax.index_in_dim(x, i, rank, False), (table, weights)) for i in probes
    ]
    found = _about(per_fit(_mean_of_few, rank, rows), table, weights)
    if has_float64:
        hard = per_fit(lambda s: (_is_far(s.sums) | _is_extreme(s)) & (s.sums.rows > 0), rank, found)
        found = found._replace(
            scale=jnp.ones_like(found.origin), weight_scale=jnp.ones_like(found.sums.weight)
        )
        return redo(hard, careful, (table, weights), found)
    if weights is None and length <= 4 * _FAR:  # The mean of four of so few points cannot be far.
        return found
    return redo(per_fit(_is_far, rank, found.sums), careful, (table, weights), found)


def _about(origin: Array, table: Table, weights: Array | None) -> Summed:
    sums = weighted_sums(
        lambda origin, row: join(row) - origin, origin.shape[-1], origin.ndim - 1, origin, table, weights
    )
    return Summed(sums, origin)


def _weighted(row: Table, w: Array | None) -> tuple[Array, Array]:
    w = jnp.asarray(1 if w is None else w, float)
    return jnp.where(w > 0, w * join(row), 0), w


def _about_mean(table: Table, weights: Array | None) -> Summed:
    total, weight = sum_rows(lambda _, *row: _weighted(*row), table[0].ndim - 2, None, table, weights)
    return _about(divide(total, weight[..., None]), table, weights)


def _mean_of_few(rows: list[tuple[Table, Array | None]]) -> Array:
    """The weighted mean of some rows, or zero."""
    totals, weights = zip(*(_weighted(*row) for row in rows))
    return sum(totals) * divide(1, sum(weights))


def _is_far(sums: Sums) -> Array:
    return ((1 + 1 / _FAR) * sums.first**2 > sums.weight * diagonal(sums.second)).any()


def _is_extreme(found: Summed) -> Array:
    # Squares that are zero about a zero origin may have underflowed, so a column of zeros counts too.
    sizes = jnp.append(diagonal(found.sums.second) / found.sums.weight + found.origin**2, found.sums.weight)
    return ~((sizes > 1 / _RANGE) & (sizes < _RANGE)).all()


def _rescaled(table: Table, weights: Array | None) -> Summed:
    """The sums about the mean, with the weights and each column divided by about their largest value."""
    rank = table[0].ndim - 2
    rows, weight_scale = per_fit(join, rank + 1, table), jnp.ones((1,) * rank)
    if weights is not None:
        weight_scale = power_of_two(weights.astype(float).max(-1, initial=0))
        weights = weights / weight_scale[..., None]
        rows = jnp.where(weights[..., None] > 0, rows, 0)
    scale = power_of_two(jnp.abs(rows).max(-2, initial=0))
    return _about_mean([rows / scale[..., None, :]], weights)._replace(scale=scale, weight_scale=weight_scale)


def power_of_two(x: Array) -> Array:
    """The power of two at or below positive `x`, kept where its reciprocal is a normal number."""
    exponent = lax.bitcast_convert_type(x, jnp.int64) & (0x7FF << 52)
    return jnp.minimum(jnp.maximum(lax.bitcast_convert_type(exponent, jnp.float64), 2.0**-1022), 2.0**1022)
