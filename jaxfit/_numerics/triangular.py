"""Cholesky's factor and substitution for one matrix: unrolled if it is small, and LAPACK's if not."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.derivatives import inverse_sqrt

_SMALL = 9


def cholesky(matrix: Array) -> Array:
    """The upper triangle `R` with `Rt R = matrix`. It holds NaN if the matrix is not positive definite."""
    order = len(matrix)
    if order > _SMALL:
        return lax.linalg.cholesky(matrix, symmetrize_input=False).T
    rows = []
    for k in range(order):
        rows.append(jnp.where(np.arange(order) >= k, matrix[k] * inverse_sqrt(matrix[k, k]), 0))
        matrix = matrix - jnp.outer(rows[k], rows[k])
    return jnp.array(rows)


def over_triangle(rows: Array, triangle: Array) -> Array:
    """`rows @ inv(triangle)` for one row or several, by substitution, which is stable for any triangle."""
    order = len(triangle)
    if order > _SMALL:
        transposed = rows.reshape(-1, order).T  # LAPACK then reads the rows as they lie.
        return lax.linalg.triangular_solve(triangle, transposed, left_side=True, transpose_a=True).T.reshape(
            rows.shape
        )
    columns = []
    for k in range(order):
        columns.append(rows[..., k] * (1 / triangle[k, k]))
        rows = rows - columns[k][..., None] * triangle[k]
    return jnp.stack(columns, -1)


def under_triangle(triangle: Array, column: Array) -> Array:
    """`inv(triangle) @ column`."""
    return over_triangle(column[::-1], triangle.T[::-1, ::-1])[::-1]
