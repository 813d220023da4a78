"""The rotation nearest to a matrix, and its derivative."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.derivatives import divide, inverse_sqrt
from jaxfit._numerics.eigen import CLOSED_FORM, complement, diagonal, eigh, symmetric


def nearest_rotation(matrix: Array) -> tuple[Array, Array]:
    """The rotation `R` that maximises `trace(Rt matrix)`, and the eigenvectors of that symmetric product.

    The matrix is finite, of norm up to about one. Not differentiable.
    """
    if len(matrix) > CLOSED_FORM:
        u, _, v = jnp.linalg.svd(matrix)
        return u.at[:, -1].multiply(jnp.sign(jnp.linalg.det(u @ v))) @ v, v
    rotation = (jnp.ones_like, _in_the_plane, _in_space)[len(matrix) - 1](matrix)
    return rotation, eigh(symmetric(rotation.T @ matrix))[1]


def _unit(vector: Array) -> Array:
    square = vector @ vector
    return jnp.where(square > 2.0**-900, vector * inverse_sqrt(square), np.eye(len(vector))[0])


def _in_the_plane(m: Array) -> Array:
    cos, sin = _unit(jnp.array([m[0, 0] + m[1, 1], m[1, 0] - m[0, 1]]))
    return jnp.array([[cos, -sin], [sin, cos]])


def _in_space(matrix: Array) -> Array:
    """Match the leading singular vectors, which squaring does not harm, and then turn about them."""
    v = eigh(matrix.T @ matrix)[1][0]
    u = _unit(matrix @ v)
    across_u, across_v = complement(u), complement(v)
    return jnp.outer(u, v) + across_u.T @ _in_the_plane(across_u @ matrix @ across_v.T) @ across_v


@jax.custom_jvp
def settle(matrix: Array, firm: Array) -> Array:
    """The rotation nearest to a matrix that is already diagonal: the identity, with its derivatives.

    They divide by sums of two diagonal entries, where those are marked `firm`, and so are exact at ties.
    """
    return jnp.eye(len(matrix))


@settle.defjvp
def _settle_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # With dR = R S and S skew, T = Rt matrix stays symmetric if T S + S T = E - Et, where E = Rt d(matrix).
    rotation = settle(*primals)
    t, e = rotation.T @ primals[0], rotation.T @ tangents[0]
    values = lax.stop_gradient(diagonal(t))
    inverse = divide(1, jnp.where(primals[1], values[:, None] + values, 0))
    s = lax.custom_linear_solve(lambda s: t @ s + s @ t, e - e.T, lambda _, y: inverse * y, symmetric=True)
    return rotation, rotation @ s
