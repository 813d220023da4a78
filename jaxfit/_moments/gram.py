"""Weighted sums of rows and of their outer products, by the loop that suits the number of columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._moments.table import Table, weighed
from jaxfit._numerics.batches import CHUNK, in_parts, sum_blocks, vectorized
from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.eigen import symmetric

_NARROW = 13  # More columns have too many products for one fused loop, and go to a matrix product.


class Sums(NamedTuple):
    """The sums of `w`, `w > 0`, `w x` and `w outer(x, x)`. The count of `rows` is negative if a weight is."""

    weight: Array
    rows: Array
    first: Array
    second: Array

    def mean_and_covariance(self) -> tuple[Array, Array]:
        """Of one set."""
        inverse = divide(1, self.weight)
        mean = self.first * inverse
        return mean, self.second * inverse - jnp.outer(mean, mean)


def weighted_sums(table: Table) -> Sums:
    """The sums of each set of a batch. Not differentiable."""
    width = table.width
    if width > _NARROW:
        return in_parts(_by_matrix_product, (table,), table.rank, -(-table.rows_in_all * width // CHUNK))
    return table.sum(lambda _, x, w: Sums(w, _counted(w, table), w * x, symmetric(jnp.outer(w * x, x))))


def _counted(w: Array, table: Table) -> Array:
    if table.weights is None or table.weights.dtype != np.float64:
        return jnp.where(w > 0, 1.0, w * 2.0**800)  # Cheaper than a second test, and as telling.
    return jnp.where(w > 0, 1.0, jnp.where(w == 0, 0.0, -jnp.inf))


def _by_matrix_product(table: Table) -> Sums:
    def scaled(shared: Any, data: Any, w: Array | None) -> Array:
        row, w = weighed(table.row(shared, data), w)
        return row * jnp.sqrt(w)

    def of_block(data: Any, weights: Array | None) -> Sums:
        rows = vectorized(jax.vmap(scaled, (None, 0, 0)), table.rank)(table.shared, data, weights)
        w = (
            jnp.ones(rows.shape[:-1])
            if weights is None
            else jnp.broadcast_to(weights, rows.shape[:-1]).astype(float)
        )
        return Sums(
            w.sum(-1),
            _counted(w, table).sum(-1),
            (jnp.sqrt(w)[..., None, :] @ rows)[..., 0, :],
            rows.mT @ rows,
        )

    return sum_blocks(
        of_block, table.rank, (table.data, table.weights), max(CHUNK // table.width, table.width)
    )
