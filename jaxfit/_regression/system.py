"""The normal equations of one problem, and the solution that a root of their inverse gives."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._interface.status import Status, flag, has_values
from jaxfit._moments.centre import Summed
from jaxfit._numerics.derivatives import sqrt
from jaxfit._numerics.double import EPS
from jaxfit._numerics.eigen import diagonal
from jaxfit._regression.problem import Answer, Factor, penalty

METHODS = ("auto", "qr", "svd", "normal", "eigh")

# The condition numbers up to which a method's quick route holds. The normal equations err by the square
# times EPS: "auto" leaves them while that is below float32's rounding, and "normal" flags an error of 1e-5.
LIMITS = {"auto": 1.5e4, "normal": 1e5, "eigh": 1e5, "qr": 1e6, "svd": 1e6}

Solution = tuple[Factor, Answer]


class Settings(NamedTuple):
    method: str
    intercept: bool
    resolution: float
    """Of the columns' data, unless they come as moments, which know their own."""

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


def system_of(settings: Settings, found: Summed, ridge: Array | None, rcond: Array | None) -> System:
    moments = found.centred()
    mean, status, columns = moments.mean / moments.scale, moments.status, len(moments.mean) - 1
    for option in ridge, rcond:
        if option is not None:
            status = flag(status, ~((option >= 0) & (option < jnp.inf)), Status.INVALID)
    added = penalty(ridge, moments.weight, moments.scale[:-1], pad=True)
    about_zero = 0 if settings.intercept else jnp.outer(mean, mean)
    gram = moments.covariance + added * np.eye(columns + 1) + about_zero
    eps = jnp.asarray(settings.resolution) if found.resolution is None else found.resolution
    cutoff = jnp.where(eps > EPS, 4 * eps, jnp.maximum(moments.rows, columns) * EPS)
    cutoff = jnp.asarray(cutoff if rcond is None else jnp.maximum(rcond.astype(float), EPS))
    variances = jnp.maximum(diagonal(moments.covariance), 0)
    return System(
        moments.weight, moments.rows, moments.scale, mean, variances, added, gram, eps, cutoff, status
    )


def solution_of(
    system: System, root: Array, x: Array, left: Array, rank: Any, null: Array, settings: Settings
) -> Solution:
    """From the root `P`, the coefficients, and what is `left` of the objective."""
    root, x, left, null = (jnp.where(has_values(system.status), v, 0) for v in (root, x, left, null))
    mean, norms, sizes = system.mean[:-1], system.norms()[:-1], system.sizes()[:-1]
    status = flag(system.status, rank < len(x), Status.DEGENERATE)
    if settings.squares:
        status = flag(status, ((norms[:, None] * root) ** 2).sum() > LIMITS["normal"] ** 2, Status.DEGENERATE)
    # Regressing ones on the design leaves 1 - |Pt mean|**2. A ridge spoils this test, but not the next.
    ones = mean @ root
    rounding = 64 * EPS * (1 + sizes @ jnp.abs(root @ ones)) + (4 * system.resolution) ** 2
    is_constant = system.variances[:-1] < (4 * system.resolution * mean) ** 2
    spans = (1 - ones @ ones <= rounding) | is_constant.any()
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
    # No fit is worse than none. So a constant target has no error, whatever shifts the solver added.
    mse = jnp.maximum(jnp.minimum(left, system.gram[-1, -1]) - system.penalty[:-1] @ (x * x), 0)
    return factor, Answer(theta, mse, system.scale[-1], system.mean[-1], system.variances[-1], status)
