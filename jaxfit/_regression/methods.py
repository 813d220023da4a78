"""The factorisations: normal equations, eigendecomposition, QR and SVD, and the choice among them."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._interface.status import Status, flag, has_values
from jaxfit._moments.centre import Summed, summed_carefully, summed_quickly
from jaxfit._moments.table import Table
from jaxfit._moments.triangle import from_scratch, orthogonalised
from jaxfit._numerics.batches import redo
from jaxfit._numerics.derivatives import divide, sqrt
from jaxfit._numerics.double import EPS
from jaxfit._numerics.eigen import diagonal
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.svd import svd
from jaxfit._numerics.triangular import cholesky, over_triangle
from jaxfit._regression.problem import Answer, Factor, penalty

METHODS = ("auto", "qr", "svd", "normal", "eigh")

# The condition numbers up to which a method's quick route holds. The normal equations err by the square
# times EPS: "auto" leaves them while that is below float32's rounding, and "normal" flags an error of 1e-5.
_LIMITS = {"auto": 1.5e4, "normal": 1e5, "eigh": 1e5, "qr": 1e6, "svd": 1e6}

Solution = tuple[Factor, Answer]


class Settings(NamedTuple):
    method: str
    intercept: bool
    resolution: float | None
    """Of the columns' data, unless they come as moments, which know it."""

    @property
    def squares(self) -> bool:
        """Whether only the normal matrix is used."""
        return self.method in ("normal", "eigh")


class System(NamedTuple):
    """The normal equations of one problem. Vectors cover the columns and then the target."""

    weight: Array
    rows: Array
    scale: Array
    mean: Array
    variances: Array
    penalty: Array
    gram: Array
    resolution: Array
    cutoff: Array
    """The relative singular value below which a direction counts as null."""
    status: Array

    def norms(self) -> Array:
        return sqrt(diagonal(self.gram))

    def sizes(self) -> Array:
        """The uncentred norms, to which the rounding of the data is in proportion."""
        return sqrt(self.variances + self.mean**2 + self.penalty)


def factorise(table: Any, ridge: Array | None, rcond: Array | None, settings: Settings) -> Solution:
    """Solve each problem of a batch, whose rows are the columns and then the target."""

    def carefully(table: Any, ridge: Array | None, rcond: Array | None) -> Solution:
        system = per_fit(
            functools.partial(_system, settings), table.rank, summed_carefully(table), ridge, rcond
        )
        if settings.squares:
            return _minimum_norm(system, None, settings)
        bounds = system.norms() + EPS * system.sizes()
        rows, added = _rows(table, system, settings), None if ridge is None else system.penalty
        return _minimum_norm(
            system, from_scratch(rows, jnp.where(bounds > 0, bounds, 1), settings.intercept, added), settings
        )

    found, unsafe = summed_quickly(table)
    solution, hard = _quickly(found, table, ridge, rcond, settings)
    return redo(hard if unsafe is None else hard | unsafe, carefully, (table, ridge, rcond), solution)


def _quickly(
    found: Summed, table: Any, ridge: Array | None, rcond: Array | None, settings: Settings
) -> tuple[Solution, Array]:
    """The method as if the rank were full, and for which problems that will not do."""
    rank, make_system = table.rank, functools.partial(_system, settings)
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

    def solved(system: System, triangle: Array | None, *spectrum: Array) -> tuple[Solution, Array]:
        root, along, left, kept = _truncated(system, triangle, *spectrum, settings)
        solution, hard = _checked(system, root, along, left, settings)
        return solution, hard | (~kept.all() & has_values(system.status))

    return per_fit(solved, rank, system, triangle, *_decomposed(system, triangle))


def _system(settings: Settings, found: Summed, ridge: Array | None, rcond: Array | None) -> System:
    moments = found.centred()
    mean, status, columns = moments.mean / moments.scale, moments.status, len(moments.mean) - 1
    for option in ridge, rcond:
        status = (
            status if option is None else flag(status, ~((option >= 0) & (option < jnp.inf)), Status.INVALID)
        )
    added = penalty(ridge, moments.weight, moments.scale[:-1], pad=True)
    gram = (
        moments.covariance
        + added * np.eye(columns + 1)
        + (0 if settings.intercept else jnp.outer(mean, mean))
    )
    eps = jnp.asarray(settings.resolution) if found.resolution is None else found.resolution
    cutoff = jnp.where(eps > EPS, 4 * eps, jnp.maximum(moments.rows, columns) * EPS)
    cutoff = jnp.asarray(cutoff if rcond is None else jnp.maximum(rcond.astype(float), EPS))
    variances = jnp.maximum(diagonal(moments.covariance), 0)
    return System(
        moments.weight, moments.rows, moments.scale, mean, variances, added, gram, eps, cutoff, status
    )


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
    factor, answer = _solution(system, root, root @ along, left, len(root), jnp.zeros(root.shape), settings)
    full_rank = (len(root) + 1) * ((system.sizes()[:-1, None] * root) ** 2).sum() * system.cutoff**2 < 1
    easy = full_rank & (factor.condition() < _LIMITS[settings.method]) & jnp.isfinite(left)
    return (factor, answer), ~easy & has_values(system.status)


def _solution(
    system: System, root: Array, x: Array, left: Array, rank: Any, null: Array, settings: Settings
) -> Solution:
    """From the root `P`, the coefficients, and what is `left` of the objective."""
    root, x, left, null = (jnp.where(has_values(system.status), v, 0) for v in (root, x, left, null))
    mean, norms, sizes = system.mean[:-1], system.norms()[:-1], system.sizes()[:-1]
    status = flag(system.status, rank < len(x), Status.DEGENERATE)
    if settings.squares:
        status = flag(
            status, ((norms[:, None] * root) ** 2).sum() > _LIMITS["normal"] ** 2, Status.DEGENERATE
        )
    # Regressing a column of ones on the design leaves 1 - |Pt mean|**2. A ridge hides that from all but one column.
    ones = mean @ root
    rounding = 64 * EPS * (1 + sizes @ jnp.abs(root @ ones)) + (4 * system.resolution) ** 2
    spans = (1 - ones @ ones <= rounding) | (
        system.variances[:-1] < (4 * system.resolution * mean) ** 2
    ).any()
    origin, theta = (mean, jnp.append(x, 0)) if settings.intercept else (jnp.zeros_like(mean), x)
    rank = jnp.where(has_values(status), jnp.asarray(rank, float) + settings.intercept, 0)
    factor = Factor(
        system.weight,
        system.rows,
        system.scale[:-1],
        origin,
        norms,
        root,
        null,
        rank,
        jnp.array(True) if settings.intercept else spans,
        status,
    )
    mse = jnp.maximum(left - system.penalty[:-1] @ (x * x), 0)
    return factor, Answer(theta, mse, system.scale[-1], system.mean[-1], system.variances[-1], status)


def _equilibration(system: System) -> tuple[Array, Array]:
    """What scales each column to length one, and which columns are more than a rounded constant."""
    norms, sizes = system.norms()[:-1], system.sizes()[:-1]
    varies = norms > jnp.minimum(system.cutoff, 0.5) * sizes
    return 1 / jnp.where(varies, norms, jnp.where(sizes > 0, sizes, 1)), varies


def _decomposed(system: System, triangle: Array | None) -> tuple[Array, Array, Array]:
    """The SVD of the equilibrated triangle or, without one, the eigendecomposition of the normal matrix."""

    def equilibrated(system: System, triangle: Array | None) -> Array:
        scale = jnp.multiply(*_equilibration(system))
        matrix = (
            scale[:, None] * system.gram[:-1, :-1] * scale if triangle is None else triangle[:-1, :-1] * scale
        )
        return jnp.where(jnp.isfinite(matrix).all(), matrix, 0)

    return svd(per_fit(equilibrated, system.status.ndim, system, triangle), symmetric=triangle is None)


def _truncated(
    system: System, triangle: Array | None, u: Array, s: Array, v: Array, settings: Settings
) -> tuple[Array, ...]:
    """The root without its null directions, the target along the others, what is left, and which those are."""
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


def _minimum_norm(system: System, triangle: Array | None, settings: Settings) -> Solution:
    """The solution at any rank: the shortest, unless rounding would make that one fit worse."""

    def null_vectors(system: System, triangle: Array | None, u: Array, s: Array, v: Array) -> tuple:
        *solved, kept = _truncated(system, triangle, u, s, v, settings)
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
        s: Array,
    ) -> Solution:
        scale = system.scale[:-1] / system.scale[:-1].max()
        place = (s[:, None] < s).sum(1, dtype=float)
        basis = jnp.where((place < len(s) - rank)[:, None], u, 0)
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
        return _solution(
            system, root, root @ along, left, rank, (scale * basis).T @ (scale * basis), settings
        )

    rank = system.status.ndim
    *solved, null = per_fit(null_vectors, rank, system, triangle, *_decomposed(system, triangle))
    return per_fit(projected, rank, system, triangle, *solved, *svd(null)[:2])
