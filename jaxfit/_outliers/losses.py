"""The losses of M-estimation, and the scale against which they measure an error."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit._numerics.derivatives import divide, sqrt
from jaxfit._outliers.median import quantile

# The factor of a row's weight, from its error over the scale.
# All but L1 are 95% efficient on Gaussian noise.
LOSSES: dict[str, Callable[[Array], Array]] = {
    "tukey": lambda u: (1 - jnp.minimum(u / 4.685, 1) ** 2) ** 2,
    "huber": lambda u: 1.345 / jnp.maximum(u, 1.345),
    "cauchy": lambda u: 1 / (1 + (u / 2.385) ** 2),
    "l1": lambda u: 1e-4 / jnp.maximum(u, 1e-4),
}
_GAUSSIAN_MEDIAN = 0.6744897501960817


class Scaling(NamedTuple):
    """How the scale of a batch follows from its errors, which are distances over their deviations."""

    given: Array | None
    share: Array
    """Of the rows, that lie within the median. They are more than a fit can pass through."""
    rounding: Array
    """Of the data. No distance counts as less."""
    noise: Array
    """Of the arithmetic. A distance that changes by less has settled."""

    def scale(self, errors: Array, present: Array) -> Array:
        if self.given is not None:
            return jnp.broadcast_to(self.given, errors.shape[:-1])
        median = quantile(errors, present, self.share)
        return jnp.where(median > 0, median / _GAUSSIAN_MEDIAN, 1)  # It is zero only for a set that failed.


def ratios(errors: Array, scale: Array) -> Array:
    """Errors over the scale. NaN counts as zero, so that the row keeps its weight for the fit to flag."""
    return jnp.minimum(jnp.where(jnp.isnan(errors), 0, errors) * (1 / scale[..., None]), 1e150)


def inflation(u: Array, present: Array, loss: str) -> Array:
    """What turns the standard errors of a weighted fit into those of the M-estimate: relative, then absolute.

    With `psi(u) = u factor(u)`, its variance is `mean(psi**2) / mean(psi')**2` times that of least squares.
    """
    factors = LOSSES[loss](u)
    # A secant stands for the slope, which for L1 is all in one step.
    slopes = 2 * sum(sign * (v := u + sign / 4) * LOSSES[loss](jnp.abs(v)) for sign in (1, -1))
    squares, slope, kept, rss, rows = (
        jnp.where(present, x, 0).sum(-1)
        for x in ((u * factors) ** 2, slopes, factors, u * factors * u, factors > 0)
    )
    ratio = divide(kept, slope**2, 1.0) * squares
    return sqrt(jnp.stack([divide(ratio * rows, rss, 1.0), ratio], -1))
