"""The symmetric eigenproblem of one small matrix, and a derivative that survives ties.

Eigenvalues descend, and eigenvectors are the rows of a matrix.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.derivatives import divide, inverse_sqrt

CLOSED_FORM = 3
"""The largest order that is solved in closed form. Graded matrices keep their small eigenvalues there."""


def diagonal(matrix: Array) -> Array:
    """The diagonal, by a slice, which unrolls where a gather does not."""
    order = matrix.shape[-1]
    return matrix.reshape(*matrix.shape[:-2], order * order)[..., :: order + 1]


def symmetric(matrix: Array) -> Array:
    """The upper triangle, mirrored. Unrolled, the lower triangle is then never computed."""
    return jnp.where(np.tri(matrix.shape[-1], dtype=bool), matrix.mT, matrix)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors of a finite matrix of order up to three and norm about one."""
    if len(matrix) == 1:
        return matrix[0], jnp.ones((1, 1))
    return _two_by_two(matrix) if len(matrix) == 2 else _three_by_three(symmetric(matrix))


def _two_by_two(matrix: Array) -> tuple[Array, Array]:
    """Jacobi's rotation, by the smaller of the two angles."""
    a, b, c = matrix[0, 0], matrix[0, 1], matrix[1, 1]
    half = (a - c) / 2
    tan = divide(b, jnp.abs(half) + jnp.sqrt(half * half + b * b))
    x, y = jnp.where(half >= 0, jnp.array([1, tan]), jnp.array([tan, 1])) * inverse_sqrt(1 + tan * tan)
    return jnp.array([jnp.maximum(a, c) + tan * b, jnp.minimum(a, c) - tan * b]), jnp.array([[x, y], [-y, x]])


def _three_by_three(matrix: Array) -> tuple[Array, Array]:
    """Split off the eigenvector that stands most apart, and rotate the plane that is left."""
    apart, is_largest = _isolated_eigenvector(matrix)
    plane = complement(apart)
    values, turn = _two_by_two(plane @ matrix @ plane.T)
    values = jnp.append(values, apart @ matrix @ apart)
    vectors = jnp.vstack([turn @ plane, apart])
    values, vectors = (jnp.where(is_largest, jnp.concatenate([x[2:], x[:2]]), x) for x in (values, vectors))
    return values, vectors


def complement(vector: Array) -> Array:
    """Two rows that complete a unit vector in space to a right-handed frame."""
    x, y, z = vector  # If points are flat along a coordinate axis, this basis holds that axis exactly.
    u = jnp.where(jnp.abs(x) > jnp.abs(y), jnp.array([-z, 0, x]), jnp.array([0, z, -y]))
    u = u * inverse_sqrt(u @ u)
    return jnp.array([u, [y * u[2] - z * u[1], z * u[0] - x * u[2], x * u[1] - y * u[0]]])


def _isolated_eigenvector(matrix: Array) -> tuple[Array, Array]:
    # Shifted and scaled to b, the matrix has the characteristic polynomial t**3 - 3 t - det(b), with
    # |det(b)| <= 2. The root farthest from zero has size sqrt(3) to 2 and lies sqrt(3) or more from the
    # others, so Newton's method finds it in three steps, and b - t I has a well-conditioned null vector.
    b = matrix - matrix[0, 0] * np.eye(3)  # Exact for a near multiple of the identity, unlike the mean.
    b = b - diagonal(b).sum() * (np.eye(3) / 3)
    b = b * divide(6**0.5, jnp.sqrt((b * b).sum()))
    det = b[0] @ _adjugate(b)[0]
    size = jnp.abs(det)
    t = 1.7325 + size * (0.1596 - 0.0131 * size)
    for _ in range(3):
        t = (2 * t * t * t + size) / (3 * t * t - 3)
    # Each row of the adjugate is a multiple of the null vector. The largest diagonal entry marks the best.
    x, y, z = _adjugate(b - jnp.where(det < 0, -t, t) * np.eye(3))
    best = jnp.where(jnp.maximum(x[0], y[1]) >= z[2], jnp.where(x[0] >= y[1], x, y), z)
    return best * inverse_sqrt(best @ best), det >= 0


def _adjugate(m: Array) -> Array:
    return jnp.array(
        [
            [m[i - 2, j - 2] * m[i - 1, j - 1] - m[i - 2, j - 1] * m[i - 1, j - 2] for j in range(3)]
            for i in range(3)
        ]
    )


@jax.custom_jvp
def decouple(matrix: Array, apart: Array) -> tuple[Array, Array]:
    """The rotation `Q` that zeroes the entries of `Q matrix Qt` marked `apart`, and that product.

    The matrix is already diagonal, so the values are the identity and the matrix: this function exists
    for its derivatives. They divide only by the gaps that are marked, and so are exact at other ties.
    """
    return jnp.eye(len(matrix)), matrix


@decouple.defjvp
def _decouple_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[tuple, tuple]:
    # With dQ = S Q and S skew, T = Q matrix Qt moves by dT = E + S T - T S, where E = Q d(matrix) Qt.
    # The marked entries stay zero if T S - S T = E on them: a division by gaps, while T is diagonal.
    q, t = decouple(*primals)
    values = lax.stop_gradient(diagonal(t))
    inverse_gaps = divide(1, jnp.where(primals[1], values[:, None] - values, 0))
    e = q @ tangents[0] @ q.T
    s = lax.custom_linear_solve(lambda s: t @ s - s @ t, e, lambda _, y: inverse_gaps * y, symmetric=True)
    return (q, t), (s @ q, e + s @ t - t @ s)
