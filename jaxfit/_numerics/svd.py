"""The singular value decomposition of a batch of square matrices."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.derivatives import divide, inverse_sqrt
from jaxfit._numerics.double import EPS
from jaxfit._numerics.loops import per_fit

# A sweep up to this order is unrolled. On a CPU, it then beats LAPACK on so many matrices or more.
_SMALL, _MANY = 6, 2048
_SWEEPS = 40

Decomposition = tuple[Array, Array, Array]


def svd(matrices: Array, symmetric: bool = False) -> Decomposition:
    """`u`, `s` and `v` with `matrix @ v[k] = s[k] * u[k]`, and `s` descending. Not differentiable.

    The matrices are finite, of norm near one. If they are `symmetric` and positive semidefinite, this is
    their eigendecomposition.
    """

    def by_library(matrices: Array) -> Decomposition:
        if symmetric:
            values, vectors = (x[..., ::-1] for x in jnp.linalg.eigh(matrices))
            return vectors.mT, jnp.maximum(values, 0), vectors.mT
        u, s, v = jnp.linalg.svd(matrices)
        return u.mT, s, v

    count = math.prod(matrices.shape[:-2])
    if count <= 1:
        return by_library(matrices)
    if count >= _MANY and matrices.shape[-1] <= _SMALL:
        return jacobi(matrices)
    # A GPU's library loops over the batch.
    return lax.platform_dependent(matrices, cpu=by_library, default=jacobi)


def jacobi(matrices: Array) -> Decomposition:
    """Hestenes' method: rotate pairs of columns until all are orthogonal."""
    rank, order = matrices.ndim - 2, matrices.shape[-1]
    rounds, small = _tournament(order), order <= _SMALL

    def pack(x: Array) -> Any:
        """Row k holds column k of A V, then of V. Between loops, scalars need no shuffling."""
        return list(x.ravel()) if small else x

    def sweep(packed: Any) -> tuple[Any, Array]:
        x = jnp.asarray(packed).reshape(order, 2 * order)
        if small:
            turned: Any = []
            for partner in rounds:
                x, tan = _rotate(x, partner)
                turned.append(tan)
        else:
            x, turned = lax.scan(_rotate, x, jnp.asarray(rounds))
        return pack(x), (jnp.asarray(turned) != 0).any()

    def step(state: tuple) -> tuple:
        return *per_fit(sweep, rank, state[0]), state[2] + 1

    def finish(packed: Any) -> Decomposition:
        image, v = jnp.split(jnp.asarray(packed).reshape(order, 2 * order), 2, 1)
        s = jnp.sqrt((image * image).sum(1))
        # Sorted by a product with a permutation, since XLA's own sort is slow on short rows.
        ahead = jnp.where(np.tri(order, k=-1, dtype=bool), s >= s[:, None], s > s[:, None])
        place = (ahead.sum(1, dtype=float) == np.arange(float(order))[:, None]).astype(float)
        return place @ (image * divide(1, s)[:, None]), place @ s, place @ v

    start = per_fit(lambda a: pack(jnp.hstack([a.T, np.eye(order)])), rank, matrices)
    state = start, jnp.ones(matrices.shape[:-2], bool), 0
    state = lax.while_loop(lambda state: state[1].any() & (state[2] < _SWEEPS), step, state)
    return per_fit(finish, rank, state[0])


def _rotate(x: Array, partner: Any) -> tuple[Array, Array]:
    """Make each column orthogonal to its partner. Also returns the tangents of the angles."""
    order = len(x)
    y = jnp.array([x[k] for k in partner.tolist()]) if isinstance(partner, np.ndarray) else x[partner]
    leads = partner > np.arange(order)  # Both of a pair take the same steps, so that they are done once.
    own, other, xy = ((p[:, :order] * q[:, :order]).sum(1) for p, q in ((x, x), (y, y), (x, y)))
    gap = (jnp.where(leads, own, other) - jnp.where(leads, other, own)) / 2
    skew = (xy * xy > order * EPS**2 * (own * other)) & (own * other > 1e-290)
    tan = divide(jnp.where(skew, xy, 0), gap + jnp.where(gap < 0, -1, 1) * jnp.sqrt(gap * gap + xy * xy))
    tan = jnp.where(partner == np.arange(order), 0, tan)
    cos = jnp.where(partner == np.arange(order), 1, inverse_sqrt(1 + tan * tan))
    return cos[:, None] * x + (jnp.where(leads, 1, -1) * (cos * tan))[:, None] * y, tan


def _tournament(players: int) -> np.ndarray:
    """Each player's opponent in each round, so that all pairs meet. One who sits out is their own."""
    rounds = players - 1 + players % 2
    opponents = (np.arange(rounds)[:, None] - np.arange(rounds)) % rounds
    if players == rounds:
        return opponents
    idle = opponents == np.arange(rounds)  # The last player fills that gap.
    return np.column_stack([np.where(idle, rounds, opponents), idle.argmax(1)])
