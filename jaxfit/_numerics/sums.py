"""Many sums in one pass over memory, in the loop shape that suits their length and platform."""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_BLOCK = 512  # Longer sums go block by block, so that their rounding error does not grow with their length.
_UNROLL_ON_GPU = 32  # Up to this length, one thread should sum a whole set.
MOST_OPERANDS = 120
"""The CPU compiler stops fusing a reduction that has many more operands."""


def fused_sum(terms: Sequence[Array], platform: str) -> list[Array]:
    """The sum of each term over its last axis. Not differentiable."""
    if len(terms) > MOST_OPERANDS:
        half = len(terms) // 2
        return fused_sum(terms[:half], platform) + fused_sum(terms[half:], platform)
    terms = jnp.broadcast_arrays(*terms)
    length = terms[0].shape[-1]
    if length > 2 * _BLOCK:
        whole = length - length % _BLOCK
        blocks = _reduce([t[..., :whole].reshape(*t.shape[:-1], whole // _BLOCK, _BLOCK) for t in terms])
        return list(map(operator.add, fused_sum(blocks, platform), _reduce([t[..., whole:] for t in terms])))
    if platform != "cpu" and 0 < length <= _UNROLL_ON_GPU and length * len(terms) <= 1024:
        return [functools.reduce(lax.add, jnp.unstack(t, axis=-1)) for t in terms]
    return _reduce(terms)


def _reduce(terms: Sequence[Array]) -> list[Array]:
    zeros = [np.zeros((), t.dtype) for t in terms]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (terms[0].ndim - 1,))
