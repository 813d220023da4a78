"""Reveal the rank of a problem by an SVD or an eigendecomposition, and find its shortest solution."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.double import EPS
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.svd import svd
from jaxfit._regression.system import Settings, Solution, System, solution_of


def _equilibration(system: System) -> tuple[Array, Array]:
    """What scales each column to length one, and which columns are more than a rounded constant."""
    norms, sizes = system.norms()[:-1], system.sizes()[:-1]
    varies = norms > jnp.minimum(system.cutoff, 0.5) * sizes
    return 1 / jnp.where(varies, norms, jnp.where(sizes > 0, sizes, 1)), varies


def decomposed(system: System, triangle: Array | None) -> tuple[Array, Array, Array]:
    """The SVD of the equilibrated triangle or, without one, the eigendecomposition of the normal matrix."""

    def equilibrated(system: System, triangle: Array | None) -> Array:
        scale = jnp.multiply(*_equilibration(system))
        matrix = (scale[:, None] * system.gram[:-1, :-1] if triangle is None else triangle[:-1, :-1]) * scale
        return jnp.where(jnp.isfinite(matrix).all(), matrix, 0)

    return svd(per_fit(equilibrated, system.status.ndim, system, triangle), symmetric=triangle is None)


def truncated(
    system: System, triangle: Array | None, u: Array, s: Array, v: Array, settings: Settings
) -> tuple[Array, ...]:
    """The root less its null directions, the target along the others, what is left, and which are kept."""
    directions, sizes = _equilibration(system)[0][:, None] * v.T, system.sizes()[:-1]
    resolved = s > (256 if triangle is None else 1) * EPS * s.max()
    s = jnp.sqrt(s) if triangle is None else s
    # The rank is judged on uncentred columns of length one, beside the intercept's.
    largest = jnp.sqrt(1 + (divide(system.mean[:-1], sizes) ** 2).sum()) if settings.intercept else s.max()
    kept = resolved & (s > system.cutoff * largest * jnp.sqrt(((sizes[:, None] * directions) ** 2).sum(0)))
    root = directions * divide(1, jnp.where(kept, s, 0))
    if triangle is None:
        along = system.gram[:-1, -1] @ root
        return root, along, system.gram[-1, -1] - along @ along, kept
    along = jnp.where(kept, u @ triangle[:-1, -1], 0)
    return root, along, triangle[-1, -1] ** 2 + ((triangle[:-1, -1] - along @ u) ** 2).sum(), kept


def minimum_norm(system: System, triangle: Array | None, settings: Settings) -> Solution:
    """The solution at any rank: the shortest, unless rounding would make that one fit worse."""

    def null_vectors(system: System, triangle: Array | None, u: Array, s: Array, v: Array) -> tuple:
        *solved, kept = truncated(system, triangle, u, s, v, settings)
        scale = system.scale[:-1]
        # An entry at the level of rounding would be magnified by the scale of a small column.
        v = jnp.where(jnp.abs(v) > 2 * jnp.minimum(system.cutoff, 1e-6), v, 0)
        null = jnp.where(kept, 0, (_equilibration(system)[0] * (scale.min() / scale))[:, None] * v.T)
        return *solved, kept.sum(dtype=float), divide(null, jnp.abs(null).max(0))

    def projected(
        system: System,
        triangle: Array | None,
        root: Array,
        along: Array,
        left: Array,
        rank: Array,
        u: Array,
    ) -> Solution:
        scale = system.scale[:-1] / system.scale[:-1].max()
        basis = jnp.where(np.arange(float(len(u)))[:, None] < len(u) - rank, u, 0)
        shortest = root - (scale * basis).T @ (basis / scale) @ root
        moved = shortest - root  # Along a true null space, this changes no prediction.
        if triangle is None:
            change = (
                jnp.abs((moved * (system.gram[:-1, :-1] @ moved)).sum())
                + EPS * (system.norms()[:-1] @ jnp.abs(moved).sum(1)) ** 2
            )
        else:
            change = ((triangle[:-1, :-1] @ moved) ** 2).sum()
        root = jnp.where(change <= (16 * system.cutoff) ** 2 + 1e-12, shortest, root)
        return solution_of(
            system, root, root @ along, left, rank, (scale * basis).T @ (scale * basis), settings
        )

    rank = system.status.ndim
    *solved, null = per_fit(null_vectors, rank, system, triangle, *decomposed(system, triangle))
    return per_fit(projected, rank, system, triangle, *solved, svd(null)[0])
