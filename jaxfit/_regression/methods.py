"""The factorisations: normal equations, eigendecomposition, QR and SVD, and the choice among them."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._interface.status import has_values
from jaxfit._moments.centre import Source, Summed, summed_carefully, summed_quickly
from jaxfit._moments.table import Table
from jaxfit._moments.triangle import from_scratch, orthogonalised
from jaxfit._numerics.double import EPS
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.queues import redo
from jaxfit._numerics.triangular import cholesky, over_triangle
from jaxfit._regression.rank import decomposed, minimum_norm, truncated
from jaxfit._regression.system import LIMITS, Settings, Solution, System, solution_of, system_of


def factorise(table: Source, ridge: Array | None, rcond: Array | None, settings: Settings) -> Solution:
    """Solve each problem of a batch, whose rows are the columns and then the target."""

    def carefully(table: Source, ridge: Array | None, rcond: Array | None) -> Solution:
        system = per_fit(
            functools.partial(system_of, settings), table.rank, summed_carefully(table), ridge, rcond
        )
        if settings.squares:
            return minimum_norm(system, None, settings)
        bounds = system.norms() + EPS * system.sizes()
        rows, added = _rows(table, system, settings), None if ridge is None else system.penalty
        return minimum_norm(
            system, from_scratch(rows, jnp.where(bounds > 0, bounds, 1), settings.intercept, added), settings
        )

    found, unsafe = summed_quickly(table)
    solution, hard = _quickly(found, table, ridge, rcond, settings)
    return redo(hard if unsafe is None else hard | unsafe, carefully, (table, ridge, rcond), solution)


def _quickly(
    found: Summed, table: Source, ridge: Array | None, rcond: Array | None, settings: Settings
) -> tuple[Solution, Array]:
    """The method as if the rank were full, and for which problems that will not do."""
    rank, make_system = table.rank, functools.partial(system_of, settings)
    if settings.method in ("auto", "normal"):
        return per_fit(lambda *xs: _by_cholesky(make_system(*xs), settings), rank, found, ridge, rcond)
    system, triangle = per_fit(make_system, rank, found, ridge, rcond), None
    if not settings.squares:
        rough = per_fit(_rough_triangle, rank, system)
        triangle = orthogonalised(
            _rows(table, system, settings),
            rough,
            settings.intercept,
            None if ridge is None else system.penalty,
        )
    if settings.method == "qr":
        return per_fit(functools.partial(_by_substitution, settings=settings), rank, system, triangle)

    def solved(
        system: System, triangle: Array | None, u: Array, s: Array, v: Array
    ) -> tuple[Solution, Array]:
        root, along, left, kept = truncated(system, triangle, u, s, v, settings)
        solution, hard = _checked(system, root, along, left, settings)
        return solution, hard | (~kept.all() & has_values(system.status))

    return per_fit(solved, rank, system, triangle, *decomposed(system, triangle))


def _rows(table: Any, system: System, settings: Settings) -> Table:
    def row(shared: tuple[Array, Array], x: Array) -> Array:
        return x * shared[0] - (shared[1] if settings.intercept else 0)

    return table.map(row, (1 / system.scale, system.mean)).weighed_against(system.weight)


def _by_cholesky(system: System, settings: Settings) -> tuple[Solution, Array]:
    root = over_triangle(jnp.eye(len(system.gram) - 1), cholesky(system.gram[:-1, :-1]))
    along = system.gram[:-1, -1] @ root
    return _checked(system, root, along, system.gram[-1, -1] - along @ along, settings)


def _rough_triangle(system: System) -> Array:
    """Cholesky's factor, with the target's pivot raised so that an exact fit does not break it."""
    last = np.eye(len(system.gram))[-1]
    return cholesky(system.gram + jnp.outer(last, last) * (1e-8 * system.gram[-1, -1] + 1e-200))


def _by_substitution(system: System, triangle: Array, settings: Settings) -> tuple[Solution, Array]:
    root = over_triangle(jnp.eye(len(triangle) - 1), jnp.triu(triangle[:-1, :-1]))
    return _checked(system, root, triangle[:-1, -1], triangle[-1, -1] ** 2, settings)


def _checked(
    system: System, root: Array, along: Array, left: Array, settings: Settings
) -> tuple[Solution, Array]:
    """The solution of full rank, and whether the problem is too hard for it."""
    factor, answer = solution_of(system, root, root @ along, left, len(root), jnp.zeros(root.shape), settings)
    full_rank = (len(root) + 1) * ((system.sizes()[:-1, None] * root) ** 2).sum() * system.cutoff**2 < 1
    easy = full_rank & (factor.condition() < LIMITS[settings.method]) & jnp.isfinite(left)
    return (factor, answer), ~easy & has_values(system.status)
