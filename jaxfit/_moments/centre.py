"""The weighted moment pass.

Sums are taken in float64 about an origin among the points, so an offset of the data cancels nothing.
The rare sets for which that origin is poor, or whose squares leave the range of float64, go again.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._interface.status import Status, flag, has_values
from jaxfit._moments.gram import Sums, weighted_sums
from jaxfit._moments.summary import Summary
from jaxfit._moments.table import Table, weighed
from jaxfit._numerics.derivatives import divide, known
from jaxfit._numerics.devices import rows_are_sharded
from jaxfit._numerics.double import EPS, power_of_two
from jaxfit._numerics.eigen import diagonal, symmetric
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.queues import redo

Source = Table | Summary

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
    resolution: Array | None = None
    """Of the rows behind stored moments."""

    def centred(self) -> Centred:
        """The moments of one set."""
        weight, count, _, second = self.sums
        valid = jnp.isfinite(weight + diagonal(second).sum()) & (count >= 0)
        status = flag(flag(jnp.int32(0), count == 0, Status.EMPTY), ~valid, Status.INVALID)
        scale = jnp.ones_like(self.origin) if self.scale is None else self.scale
        shift, covariance = self.sums.mean_and_covariance()
        varies = diagonal(covariance) > 8 * EPS * shift * shift  # What is less is rounding, as for one point.
        covariance = jnp.where(varies[:, None] & varies, covariance, 0)
        weight = weight if self.weight_scale is None else weight * self.weight_scale
        moments = weight, count, (self.origin + shift) * scale, covariance
        weight, count, mean, covariance = (jnp.where(has_values(status), x, 0) for x in moments)
        return Centred(weight, count, mean, covariance, scale, status)


def summed(table: Source) -> Summed:
    """Sum the rows of each set of a batch."""
    found, hard = summed_quickly(table)
    return found if hard is None else redo(hard, summed_carefully, (table,), found)


def summed_quickly(table: Source) -> tuple[Summed, Array | None]:
    """One pass, and which sets need `summed_carefully` instead, if any can."""
    if isinstance(table, Summary) or table.rows_in_all <= _TINY or rows_are_sharded():
        return summed_carefully(table), None

    def mean_of_few(shared: Any, probes: list[tuple[Any, Array | None]]) -> Array:
        rows = [weighed(table.row(shared, data), w) for data, w in probes]
        return sum(w * x for x, w in rows) * divide(1, sum(w for _, w in rows))

    probes = [table.at(i) for i in np.linspace(0, table.length - 1, min(table.length, 4), dtype=int)]
    found = _about(per_fit(mean_of_few, table.rank, table.shared, probes), table)
    if table.has_float64:
        hard = per_fit(lambda s: (_is_far(s) | _is_extreme(s)) & (s.sums.rows > 0), table.rank, found)
        return found._replace(
            scale=jnp.ones_like(found.origin), weight_scale=jnp.ones_like(hard, float)
        ), hard
    if table.weights is None and table.length <= 4 * _FAR:  # The mean of four of so few rows cannot be far.
        return found, None
    return found, per_fit(_is_far, table.rank, found)


def summed_carefully(table: Source) -> Summed:
    """The sums about the mean. Float64 weights and columns are first scaled to a size near one."""
    if isinstance(table, Summary):
        return Summed(table.sums(), table.mean, resolution=table.resolution)
    scale = weight_scale = None
    if table.has_float64:
        part = 1 / max(table.length, 1)
        scale, weight_scale = map(power_of_two, table.sum(lambda _, x, w: (part * jnp.abs(x), part * w)))
        weight_scale = jnp.ones_like(weight_scale) if table.weights is None else weight_scale
        table = table.map(jnp.multiply, 1 / scale).weighed_against(weight_scale)
    total, weight = table.sum(lambda _, x, w: (w * x, w))
    return _about(divide(total, weight[..., None]), table)._replace(scale=scale, weight_scale=weight_scale)


def moving_moments(products: Array, covariance: Array) -> tuple[Array, Array, Array]:
    """The relative weight, the mean and the covariance of centred rows `x`, from `mean_outer` of `(1, x)`."""
    weight = known(1, products[0, 0])
    shift = known(0, products[0, 1:]) / weight
    return weight, shift, known(covariance, symmetric(products[1:, 1:])) / weight - jnp.outer(shift, shift)


def _about(origin: Array, table: Table) -> Summed:
    return Summed(weighted_sums(table, origin), origin)


def _is_far(found: Summed) -> Array:
    weight, _, first, second = found.sums
    rounding = 8 * EPS * weight * found.origin  # Of the origin of a constant column.
    return ((1 + 1 / _FAR) * first**2 > weight * diagonal(second) + rounding**2).any()


def _is_extreme(found: Summed) -> Array:
    # Squares that are zero about a zero origin may have underflowed, so a column of zeros counts too.
    sizes = jnp.append(diagonal(found.sums.second) / found.sums.weight + found.origin**2, found.sums.weight)
    return ~((sizes > 1 / _RANGE) & (sizes < _RANGE)).all()
