"""Weighted medians of distances. They are found by bisection on the bits, as XLA's sort is far slower."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.derivatives import divide

_TIE = 1e-12  # Sums of weights that agree so closely are equal but for rounding.


def threshold(distances: Array, weights: Array, share: Array, bits: int | None = None) -> Array:
    """The least distance within which lies this `share` of the weight, cut down to so many bits of mantissa.

    NaN counts as the largest. Not differentiable.
    """
    info = np.finfo(distances.dtype)
    kind = np.int64 if info.bits == 64 else np.int32
    codes, needed = lax.bitcast_convert_type(jnp.abs(distances), kind), share * weights.sum(-1) * (1 - _TIE)

    def halve(bit: Array, low: Array) -> Array:
        trial = low | (kind(1) << (info.bits - 2 - bit).astype(kind))
        return jnp.where(jnp.where(codes < trial[..., None], weights, 0).sum(-1) < needed, trial, low)

    low = jnp.zeros(jnp.broadcast_shapes(codes.shape[:-1], needed.shape), kind)
    return lax.bitcast_convert_type(
        lax.fori_loop(0, info.nexp + (info.nmant if bits is None else bits), halve, low), distances.dtype
    )


def quantile(distances: Array, weights: Array, share: Array) -> Array:
    """The weighted quantile: the mean of the two nearest, where the weight divides exactly between them."""
    fixed, weights = lax.stop_gradient((distances, weights))
    low = threshold(fixed, weights, share)[..., None]
    is_split = jnp.where(fixed <= low, weights, 0).sum(-1) <= share * weights.sum(-1) * (1 + _TIE)
    high = jnp.where((fixed > low) & (weights > 0), fixed, jnp.inf).min(-1, keepdims=True, initial=jnp.inf)

    def at(value: Array) -> Array:
        there = (fixed == value) & (weights > 0)
        return divide(jnp.where(there, distances, 0).sum(-1, float), there.sum(-1))

    return (at(low) + at(jnp.where(is_split[..., None] & (high < jnp.inf), high, low))) / 2
