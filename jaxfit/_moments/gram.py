"""Weighted sums of rows and of their outer products, by the loop that suits the number of columns."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._moments.table import Table, weighed
from jaxfit._numerics.batches import BLOCK, in_chunks, vectorized
from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.devices import across_devices
from jaxfit._numerics.eigen import symmetric
from jaxfit._numerics.loops import fuses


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


def weighted_sums(table: Table, origin: Array | None = None) -> Sums:
    """The sums of the rows of each set of a batch, less `origin`. Not differentiable."""
    origin = jnp.zeros((1,) * table.rank + (table.width,)) if origin is None else origin

    def terms(_: None, x: Array, w: Array) -> Sums:
        return Sums(w, _counted(w, table), w * x, symmetric(jnp.outer(w * x, x)))

    offsets = table.map(lambda origin, row: row - origin, origin)
    if offsets.sum(terms, loop=functools.partial(fuses, table.width)):
        return offsets.sum(terms)
    return across_devices(lax.psum, _by_matrix_product(table, origin))


def _counted(w: Array, table: Table) -> Array:
    if table.weights is None or table.weights.dtype != np.float64:
        return jnp.where(w > 0, 1.0, w * 2.0**800)  # Cheaper than a second test, and as telling.
    return jnp.where(w > 0, 1.0, jnp.where(w == 0, 0.0, -jnp.inf))


def _by_matrix_product(table: Table, origin: Array) -> Sums:
    def scaled(shared: Any, data: Any, w: Array | None) -> tuple[Array, Array]:
        row, origin = table.row(shared[0], data), shared[1]
        # The last column is often a target. Apart from it, the others are read as they lie, in whole vectors.
        head, _ = weighed(row[:-1] - origin[:-1], w)
        last, w = weighed(row[-1] - origin[-1], w)
        return head * jnp.sqrt(w), jnp.array([last, 1]) * jnp.sqrt(w)

    def products(x: Array, y: Array) -> Array:  # On a CPU, a batch of short products beats one long one.
        blocks = x.shape[-2] // BLOCK if x.shape[-2] % BLOCK == 0 < x.shape[-2] else 1
        x, y = (v.reshape(*v.shape[:-2], blocks, v.shape[-2] // blocks, v.shape[-1]) for v in (x, y))
        return (x.mT @ y).sum(-3)

    def of_chunk(shared: Any, data: Any, weights: Array | None) -> Sums:
        head, tail = vectorized(scaled, table.rank + 1)(shared, data, weights)
        border = jnp.concatenate([products(tail, head), products(tail, tail)], -1)
        second = jnp.block([[products(head, head), border[..., :1, :-2].mT], [border[..., :1, :-1]]])
        w = jnp.broadcast_to(jnp.asarray(1 if weights is None else weights, float), head.shape[:-1])
        return Sums(border[..., 1, -1], _counted(w, table).sum(-1), border[..., 1, :-1], second)

    shared = jax.tree.map(lambda x: jnp.expand_dims(x, table.rank), (table.shared, origin))
    return in_chunks(of_chunk, (shared, table.data, table.weights), table.rank, table.width)
