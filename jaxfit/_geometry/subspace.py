"""Planes and subspaces in any dimension."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._geometry.shape import Flat, Surface, flat_fields, tilt_variance
from jaxfit._interface.inputs import as_array, as_count
from jaxfit._interface.status import Status, flag
from jaxfit._kernel import Argument
from jaxfit._moments.axes import Axes, axes_kernel
from jaxfit._moments.moments import Moments, as_points_or_moments
from jaxfit._numerics.derivatives import divide, norm
from jaxfit._numerics.eigen import diagonal, symmetric


class PlaneFit(Flat, Surface):
    """The plane `normal . x = offset`. `covariance()` is of the normal's components, then the offset."""

    normal: Array
    """The unit normal `(..., d)`."""
    offset: Array
    """The signed distance of the plane from the origin."""
    variances: Array
    """The variances `(..., d)` along the principal axes, descending. The last is `mse`."""
    _tilt: Array

    _exact = ("centroid", "normal")

    @property
    def min_points(self) -> int:
        return self.normal.shape[-1]

    def _leverage(self, point: Array) -> Array:
        arm = divide(point - self.centroid, self._unit())
        return 1 + arm @ self._tilt @ arm

    def _residual(self, point: Array) -> Array:
        return (point - self.centroid) @ self.normal

    def _project(self, point: Array) -> Array:
        return point - self._residual(point) * self.normal

    def _unit_covariance(self) -> Array:
        # The plane shifts and tilts independently about its centroid, which is `arm` from its foot.
        arm = self.centroid - (self.centroid @ self.normal) * self.normal
        jacobian = jnp.vstack([np.eye(len(arm)), arm])
        return jacobian @ divide(self._tilt, self._unit() ** 2) @ jacobian.T + np.diag([0] * len(arm) + [1])


class SubspaceFit(Flat):
    """The subspace through `centroid` that `basis` spans.

    `covariance()` is of the basis, row by row, then the centroid. It counts only errors that move the
    subspace, and not those that turn or slide it within itself.
    """

    basis: Array
    """Orthonormal rows `(..., dim, d)`: the principal axes, from the longest."""
    variances: Array
    """The variances `(..., d)` along all principal axes, descending. Those past `dim` sum to `mse`."""
    _span: Array
    """The basis again, with a derivative that does not turn it within the subspace."""
    _tilt: Array

    _exact = ("centroid", "_span")

    @property
    def min_points(self) -> int:
        return self.basis.shape[-2] + 1

    def _leverage(self, point: Array) -> Array:
        return 1 + self._tilt @ divide(self.basis @ (point - self.centroid), self._unit()) ** 2

    def _error(self, point: Array) -> Array:
        offset = point - self.centroid
        return offset - self._span @ offset @ self._span

    def _distance(self, point: Array) -> Array:
        return norm(self._error(point))

    def _project(self, point: Array) -> Array:
        return point - self._error(point)

    def _unit_covariance(self) -> Array:
        variances = jnp.append(divide(self._tilt, self._unit() ** 2), 1)
        return jnp.kron(jnp.diag(variances), np.eye(len(self.centroid)) - self._span.T @ self._span)


def fit_plane(
    points: ArrayLike | Moments, weights: ArrayLike | None = None, *, toward: ArrayLike | None = None
) -> PlaneFit:
    """Fit the hyperplane that minimises the weighted mean squared orthogonal distance to points.

    Args:
        points: `(..., n, d)`, with `d` at least 2, or their `Moments`.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        toward: `(..., d)`, a direction for the normal to face. For a viewpoint, pass `sensor - centroid`.
            By default the normal's last non-zero component is positive.

    >>> fit = jaxfit.fit_plane([[0, 0, 2], [1, 0, 2], [0, 1, 2], [1, 1, 2]])
    >>> print(fit.normal, fit.offset)
    [0. 0. 1.] 2.0
    """
    points, weights, order = as_points_or_moments(points, weights)
    if order < 2:
        raise ValueError("points has one coordinate, but a plane needs (..., n, d) with d at least 2")
    if toward is not None:
        toward = as_array("toward", toward)
        if toward.shape[-1:] != (order,):
            raise ValueError(f"toward has shape {toward.shape}, but must be a direction (..., {order})")
    return _fit_plane(points, weights, toward)


@axes_kernel(Argument("toward", 1, is_data=False, rows=False))
def _fit_plane(axes: Axes, toward: Array | None) -> PlaneFit:
    dim = len(axes.mean) - 1
    frame, covariance, status = axes.split(dim)
    normal, across = frame[dim], covariance[dim, dim]
    if toward is not None:
        normal = jnp.where(normal @ toward.astype(float) < 0, 0 - normal, normal)
        status = flag(status, ~jnp.isfinite(toward).all(), Status.INVALID)
    return PlaneFit(
        status=status,
        normal=normal,
        offset=normal @ axes.mean,
        variances=axes.principal()[1] * axes.unit * axes.unit,
        _tilt=symmetric(frame[:dim].T @ _tilt_matrix(covariance[:dim, :dim], across) @ frame[:dim]),
        **flat_fields(axes, dim, across),
    )


def _tilt_matrix(along: Array, across: Array) -> Array:
    """`tilt_variance` of a matrix whose value is diagonal, with a derivative that ties do not upset."""
    lever = along - across * np.eye(len(along))
    inverse = divide(1, lax.stop_gradient(diagonal(lever)))[:, None]

    def solve(y: Array) -> Array:
        return lax.custom_linear_solve(lambda x: lever @ x, y, lambda _, y: inverse * y, symmetric=True)

    return solve(solve(along))


def fit_subspace(points: ArrayLike | Moments, weights: ArrayLike | None = None, *, dim: int) -> SubspaceFit:
    """Fit the affine subspace that minimises the weighted mean squared distance to points: their PCA.

    Args:
        points: `(..., n, d)`, or their `Moments`. There may be fewer points than dimensions.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        dim: the dimension of the subspace, from 1 (a line) to `d`.

    >>> fit = jaxfit.fit_subspace([[0, 0, 0], [1, 2, 2], [2, 4, 4]], dim=1)
    >>> print(fit.basis.round(3))
    [[0.333 0.667 0.667]]
    """
    points, weights, order = as_points_or_moments(points, weights)
    dim = as_count("dim", dim, 1, order)
    return _fit_subspace(points, weights, dim=dim)


@axes_kernel()
def _fit_subspace(axes: Axes, dim: int) -> SubspaceFit:
    frame, covariance, status = axes.split(dim)
    principal, variances = axes.principal()
    left_out = diagonal(covariance)[dim:].sum()
    return SubspaceFit(
        status=status,
        basis=principal[:dim],
        variances=variances * axes.unit * axes.unit,
        _span=frame[:dim],
        _tilt=tilt_variance(variances[:dim], left_out / max(1, len(frame) - dim)),
        **flat_fields(axes, dim, left_out),
    )
