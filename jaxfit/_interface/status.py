"""How a fit ended."""

import enum

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """How a fit ended. A result holds one for each fit of its batch; larger is worse."""

    OK = 0
    """The answer is unique and was found."""
    DEGENERATE = 1
    """The data do not determine the answer at their precision. The values are one best answer."""
    NOT_CONVERGED = 2
    """The method did not reach the answer. The values are the best so far."""
    EMPTY = 3
    """No point has weight. The values are NaN, with zero gradient."""
    INVALID = 4
    """A weighted point is not finite, or a weight is negative or not finite. NaN, with zero gradient."""


def flag(status: Array, where: ArrayLike, as_: Status) -> Array:
    """Worsen `status` to `as_` where the condition holds."""
    return jnp.maximum(status, jnp.where(where, as_.value, 0)).astype(jnp.int32)


def has_values(status: Array) -> Array:
    """Whether a fit with this status holds numbers rather than NaN."""
    return status < Status.EMPTY.value
