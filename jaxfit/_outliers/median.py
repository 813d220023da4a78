"""Medians of errors. They are found by bisection on the bits, as XLA's sort is far slower."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.derivatives import divide

_TIE = 1e-12  # More than the rounding of a share times a count.


def threshold(errors: Array, present: Array, share: Array, bits: int | None = None) -> Array:
    """The least error within which lies this `share` of the rows, cut down to so many bits of mantissa.

    NaN counts as the largest. Not differentiable.
    """
    info = np.finfo(errors.dtype)
    kind = np.int64 if info.bits == 64 else np.int32
    codes = jnp.where(present, lax.bitcast_convert_type(jnp.abs(errors), kind), np.iinfo(kind).max)
    needed = share * present.sum(-1) * (1 - _TIE)

    def halve(bit: Array, low: Array) -> Array:
        trial = low | (kind(1) << (info.bits - 2 - bit).astype(kind))
        count = (codes < trial[..., None]).sum(-1, np.float32 if codes.shape[-1] < 2**24 else float)
        return jnp.where(count < needed, trial, low)

    low = jnp.zeros(jnp.broadcast_shapes(codes.shape[:-1], needed.shape), kind)
    low = lax.fori_loop(0, info.nexp + (info.nmant if bits is None else bits), halve, low)
    return lax.bitcast_convert_type(low, errors.dtype)


def quantile(errors: Array, present: Array, share: Array) -> Array:
    """The quantile, in float64: the mean of the two nearest, where the share divides exactly between them."""
    fixed = jnp.where(present, lax.stop_gradient(errors), jnp.nan)
    low = threshold(fixed, present, share)[..., None]
    is_split = (fixed <= low).sum(-1, np.int32) <= share * present.sum(-1) * (1 + _TIE)
    high = jnp.where(fixed > low, fixed, jnp.inf).min(-1, keepdims=True, initial=jnp.inf)

    def at(value: Array) -> Array:
        return divide(jnp.where(fixed == value, errors, 0).sum(-1, float), (fixed == value).sum(-1, np.int32))

    return (at(low) + at(jnp.where(is_split[..., None] & (high < jnp.inf), high, low))) / 2
