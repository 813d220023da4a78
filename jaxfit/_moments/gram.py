"""Weighted sums of rows and of their outer products, by the loop that suits the number of columns."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._numerics.batches import CHUNK, batch_shape, fold_rows, in_chunks, vectorized
from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.eigen import symmetric
from jaxfit._numerics.loops import sum_rows

_NARROW = 17  # More columns have too many products to unroll, and go to a matrix product.


class Sums(NamedTuple):
    """The sums of `w`, `w > 0`, `w x` and `w outer(x, x)`. The count is negative if a weight is."""

    weight: Array
    rows: Array
    first: Array
    second: Array

    def mean_and_covariance(self) -> tuple[Array, Array]:
        """Of one set."""
        inverse = divide(1, self.weight)
        mean = self.first * inverse
        return mean, self.second * inverse - jnp.outer(mean, mean)


def weighted_sums(
    row: Callable[[Any, Any], Array], order: int, rank: int, shared: Any, data: Any, weights: Array | None
) -> Sums:
    """The sums of `x = row(shared, data)`, of length `order`. A row of zero weight adds nothing, even NaN."""

    def terms(shared: Any, data: Any, w: Array | None) -> Sums:
        w, count = _weight_and_count(1.0 if w is None else w)
        x = jnp.where(w > 0, row(shared, data), 0)
        return Sums(w, count, w * x, symmetric(jnp.outer(w * x, x)))

    def scaled(shared: Any, data: Any, w: Array) -> Array:
        return jnp.where(w > 0, jnp.append(row(shared, data), 1) * jnp.sqrt(w), 0)

    def by_matrix_product(shared: Any, data: Any, weights: Array | None) -> Sums:
        def add(carry: tuple[Array, Array], data: Any, w: Array) -> tuple[Array, Array]:
            w, count = _weight_and_count(w)
            rows = vectorized(lambda shared, *xs: jax.vmap(functools.partial(scaled, shared))(*xs), rank)(
                shared, data, w
            )
            return carry[0] + rows.mT @ rows, carry[1] + count.sum(-1)

        batch = batch_shape((shared, data, weights), rank)
        start = jnp.zeros((*batch, order + 1, order + 1)), jnp.zeros(batch)
        gram, count = fold_rows(add, start, rank, data, weights, max(CHUNK // order, order))
        return Sums(gram[..., -1, -1], count, gram[..., -1, :-1], gram[..., :-1, :-1])

    if order <= _NARROW:
        return sum_rows(terms, rank, shared, data, weights)
    return in_chunks(by_matrix_product, (shared, data, weights), rank)


def _weight_and_count(weights: Any) -> tuple[Array, Array]:
    w = jnp.asarray(weights, float)
    if jnp.result_type(weights) != np.float64:  # A product is cheaper than a second test, and as telling.
        return w, jnp.where(w > 0, 1.0, w * 2.0**800)
    return w, jnp.where(w > 0, 1.0, jnp.where(w == 0, 0.0, -jnp.inf))
