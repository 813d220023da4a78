"""The singular value decomposition of a batch of square matrices."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._numerics.batches import in_parts
from jaxfit._numerics.derivatives import divide, inverse_sqrt
from jaxfit._numerics.double import EPS

_SMALL = 8  # On a CPU, LAPACK is faster above this order, or on fewer matrices than `_MANY`.
_MANY = 512
_SWEEPS = 40

Decomposition = tuple[Array, Array, Array]


def svd(matrices: Array, symmetric: bool = False) -> Decomposition:
    """`u`, `s` and `v` with `matrix @ v[k] = s[k] * u[k]`, in no set order. Not differentiable.

    The matrices are finite, of norm near one. If they are `symmetric`, this is their eigendecomposition.
    """
    count, order = math.prod(matrices.shape[:-2]), matrices.shape[-1]

    def by_library(matrices: Array) -> Decomposition:
        u, s, v = jnp.linalg.svd(matrices, hermitian=symmetric)
        return u.mT, s, v

    def in_cache(matrices: Array) -> Decomposition:
        return in_parts(jacobi, (matrices,), matrices.ndim - 2, matrices.size // 2**14)

    if count <= 1:
        return by_library(matrices)
    # A GPU's library would loop over the batch.
    return lax.platform_dependent(
        matrices, cpu=in_cache if order <= _SMALL and count >= _MANY else by_library, default=jacobi
    )


def jacobi(matrices: Array) -> Decomposition:
    """Hestenes' method: rotate pairs of columns until all are orthogonal, with the batch as the last axis."""
    order = matrices.shape[-1]
    half = (order + 1) // 2
    flat = matrices.reshape(-1, order, order)
    both = jnp.concatenate([flat, jnp.broadcast_to(jnp.eye(order), flat.shape)], 1)  # A above V.
    columns = jnp.pad(both.T, ((0, order % 2), (0, 0), (0, 0)))

    def dot(x: Array, y: Array) -> Array:
        products = x[:, :order] * y[:, :order]
        return products.sum(1) if order > 32 else functools.reduce(jnp.add, jnp.unstack(products, axis=1))

    def one_round(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, y, turned = state
        xx, yy, xy = dot(x, x), dot(y, y), dot(x, y)
        xy = jnp.where((xy * xy > order * EPS**2 * xx * yy) & (xx * yy > 1e-290), xy, 0)
        gap = (xx - yy) / 2
        tan = divide(xy, gap + jnp.where(gap < 0, -1, 1) * jnp.sqrt(gap * gap + xy * xy))
        cos = inverse_sqrt(1 + tan * tan)[:, None]
        x, y = cos * (x + tan[:, None] * y), cos * (y - tan[:, None] * x)
        if half > 1:  # As in a tournament, all but the first move on one seat, and so each pair meets once.
            x, y = jnp.concatenate([x[:1], y[:1], x[1:-1]]), jnp.concatenate([y[1:], x[-1:]])
        return x, y, turned | (tan != 0)

    def sweep(state: tuple) -> tuple:
        x, y, turned = lax.fori_loop(
            0, 2 * half - 1, one_round, (*state[:2], jnp.zeros_like(state[0][:, 0], bool))
        )
        return x, y, turned.any(), state[3] + 1

    x, y, *_ = lax.while_loop(
        lambda s: s[2] & (s[3] < _SWEEPS), sweep, (columns[:half], columns[half:], True, 0)
    )
    columns = jnp.concatenate([x, y])[:order]
    s = jnp.sqrt(dot(columns, columns))
    u, v = divide(columns[:, :order], s[:, None]), columns[:, order:]
    u, s, v = (jnp.moveaxis(x, -1, 0).reshape(matrices.shape[:-2] + x.shape[:-1]) for x in (u, s, v))
    return u, s, v
