"""The triangle of the QR factorisation of a table, by orthogonalising its rows as they stream past.

Given a rough triangle `R`, a pass forms each row of `Q = A inv(R)`, and corrects `R` by the Cholesky factor
of `Qt Q`. This is Cholesky QR, repeated. It is as accurate as Householder's, and stores no `Q`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._moments.gram import Sums, weighted_sums
from jaxfit._moments.table import Table
from jaxfit._numerics.batches import in_loop, select
from jaxfit._numerics.eigen import diagonal, symmetric
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.triangular import cholesky, over_triangle


def orthogonalised(table: Table, triangle: Array, centred: bool, penalty: Array | None = None) -> Array:
    """One pass toward `Rt R = mean(w outer(row, row)) + diag(penalty)`, about the mean if `centred`.

    It lowers the condition number of `Q` by a factor of about 1e6. A shift keeps it from breaking down.
    """

    def corrected(triangle: Array, sums: Sums, penalty: Array | None) -> Array:
        eye, (mean, gram) = np.eye(len(triangle)), sums.mean_and_covariance()
        gram = gram if centred else gram + jnp.outer(mean, mean)
        if penalty is not None:
            rows = over_triangle(jnp.sqrt(penalty) * eye, jnp.triu(triangle))
            gram = gram + symmetric(rows.T @ rows)
        shift = 2.0**-46 * len(eye)
        return cholesky((gram + shift * eye) / (1 + shift)) @ jnp.triu(triangle)

    sums = weighted_sums(table.map(lambda triangle, row: over_triangle(row, triangle), triangle))
    return per_fit(corrected, table.rank, triangle, sums, penalty)


def from_scratch(table: Table, norms: Array, centred: bool, penalty: Array | None = None) -> Array:
    """The triangle at any condition number or rank, from a bound on the norm of each column."""
    return _converged(table, norms[..., None] * np.eye(norms.shape[-1]), centred, penalty, 3)


def from_covariance(table: Table, covariance: Array) -> Array:
    """The triangle about the mean, for rows of norm up to about one. Most need just one more pass."""
    shift = 2.0**-40 * table.width * np.eye(table.width)
    return _converged(table, per_fit(lambda x: cholesky(x + shift), table.rank, covariance), True, None, 2)


def _converged(table: Table, triangle: Array, centred: bool, penalty: Array | None, most: int) -> Array:
    """The `most` passes reach the level of rounding. At deficient rank, one more would magnify that."""

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        (old, left), rows = in_loop(state, table)
        new = orthogonalised(rows, old, centred, penalty)
        # No singular value of Q exceeds one, so their product is a bound on the least.
        is_done = (diagonal(new) / diagonal(old)).prod(-1) > 0.5
        return select(left > 0, (new, jnp.where(is_done, 0, left - 1)), (old, left))

    return lax.while_loop(lambda s: s[1].any(), step, (triangle, jnp.full(triangle.shape[:-2], most)))[0]
