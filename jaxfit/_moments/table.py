"""Weighted rows that are computed as they are read, and so never stored."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._interface.status import has_values
from jaxfit._numerics.batches import batch_shape
from jaxfit._numerics.derivatives import divide, gate
from jaxfit._numerics.loops import cores, sum_outer, sum_rows
from jaxfit._numerics.rules import Function


def _as_float(_: None, data: Array) -> Array:
    return data.astype(float)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """For each fit of a batch, the float64 vectors `row(shared, data[i])` and their weights."""

    data: Any
    """Arrays whose axis of rows follows the batch axes."""
    weights: Array | None
    shared: Any = None
    row: Function = dataclasses.field(default=_as_float, metadata={"static": True})
    core: int = dataclasses.field(default=2, metadata={"static": True})
    """How many axes of the first array of `data` follow the batch axes."""
    is_smooth: bool = dataclasses.field(default=True, metadata={"static": True})
    """Whether `row` has finite derivatives wherever it is finite."""

    @property
    def rank(self) -> int:
        return jax.tree.leaves(self.data)[0].ndim - self.core

    @property
    def batch(self) -> tuple[int, ...]:
        return batch_shape(self, self.rank)

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.data)[0].shape[self.rank]

    @property
    def width(self) -> int:
        return jax.eval_shape(self.row, cores(self.shared, self.rank), cores(self.data, self.rank + 1)).size

    @property
    def rows_in_all(self) -> int:
        return math.prod(self.batch) * self.length

    @property
    def has_float64(self) -> bool:
        return any(x.dtype == np.float64 for x in jax.tree.leaves((self.data, self.weights)))

    def map(self, fn: Function, shared: Any) -> Self:
        """The table of the rows `fn(shared, row)`."""
        row = self.row
        return dataclasses.replace(
            self, shared=(shared, self.shared), row=lambda s, x: fn(s[0], row(s[1], x))
        )

    def weighed_against(self, weight: Array) -> Self:
        """The table with each fit's weights, if it has any, divided by `weight`."""
        if self.weights is None:
            return self
        return dataclasses.replace(self, weights=self.weights.astype(float) * divide(1, weight)[..., None])

    def at(self, index: int) -> tuple[Any, Array | None]:
        """The data and weight of one row of each fit."""

        def pick(x: Array) -> Array:  # The rows may share a value.
            return lax.index_in_dim(x, index % x.shape[self.rank], self.rank, False)

        return jax.tree.map(pick, (self.data, self.weights))

    def sum(self, fn: Function, shared: Any = None, loop: Function = sum_rows) -> Any:
        """The sum of `fn(shared, row, weight)`. A row without weight is zero, even if its data is NaN."""

        def term(both: tuple[Any, Any], data: Any, w: Array | None) -> Any:
            return fn(both[0], *weighed(self.row(both[1], data), w))

        return loop(term, self.rank, (shared, self.shared), self.data, self.weights)

    def mean_outer(self, pair: Function, shared: Any, weight: Array, status: Array) -> Array:
        """`sum(w outer(u, v)) / weight`, for `u, v = pair(shared, row)` affine in the row.

        This is the formula to differentiate. A finite row of zero weight keeps its place, for the
        derivative in that weight, and no NaN flows back.
        """

        def term(fixed: tuple, data: Any, w: Array | None) -> tuple[Array, Array]:
            shared, own, inverse, keep = fixed
            if w is not None:
                row = lax.stop_gradient(self.row(own, data))
                u, v = lax.stop_gradient(pair(shared, row))
                keep &= jnp.isfinite(row).all() & (jnp.abs(u).sum() * jnp.abs(v).sum() < jnp.inf)
            moves = keep if self.is_smooth or w is None else keep & (w > 0)
            row = self.row(*gate(moves, (own, data)))
            u, v = pair(shared, jnp.where(keep, row if moves is keep else gate(moves, row), 0))
            return jnp.where(keep, inverse if w is None else inverse * w, 0) * u, v

        fixed = shared, self.shared, divide(1, weight), has_values(status)
        return sum_outer(term, self.rank, fixed, self.data, self.weights)


def weighed(row: Array, weight: Array | None) -> tuple[Array, Array]:
    """A row, or zero if it has no weight, and that weight in float64."""
    w = jnp.asarray(1 if weight is None else weight, float)
    return jnp.where(w > 0, row, 0), w


def cleaned(row: Array, weight: Array | None) -> tuple[Array, Array, Array]:
    """A row, its weight and its count, all safe to differentiate. A bad row is zero and counts as -inf."""
    w, finite = jnp.asarray(1 if weight is None else weight, float), jnp.abs(row).max() < 2.0**500
    good = finite & (w >= 0) & (w < jnp.inf)
    count = jnp.where(w == 0, 0.0, jnp.where(good, 1.0, -jnp.inf))
    return jnp.where(good, row, 0), jnp.where(good, w, 0), count
