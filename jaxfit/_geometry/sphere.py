"""Circles, and spheres in any dimension."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._geometry import rounds
from jaxfit._geometry.curved import METHODS, Curved, Lifting, Start, as_start, plane_normal
from jaxfit._geometry.rounds import FLATTEST, Round, size_of
from jaxfit._interface.inputs import as_choice, as_points, as_weights
from jaxfit._moments.axes import Axes
from jaxfit._numerics.derivatives import divide, norm
from jaxfit._numerics.eigen import diagonal


class SphereFit(Curved):
    """A circle or a sphere. `covariance()` is of the centre's coordinates, then the radius."""

    center: Array
    """`(..., d)`."""
    radius: Array

    _exact = ("center", "radius")

    def _dimension(self) -> int:
        return self.center.shape[-1]

    def _residual(self, point: Array) -> Array:
        return norm(point - self.center) - self.radius

    def _slopes(self, point: Array) -> Array:
        return -jnp.append(divide(self._project(point) - self.center, self.radius), 1)

    def _project(self, point: Array) -> Array:
        offset = point - self.center
        return self.center + self.radius * divide(offset, norm(offset), np.eye(len(point))[0])


class _Spheres(Lifting):
    result = SphereFit

    def lift(self, axes: Axes, z: Array) -> Array:
        return rounds.lift(z, _size(axes))

    def from_plane(self, axes: Axes, lifted: Axes) -> Start:
        normal, status = plane_normal(axes, lifted)
        return Start(jnp.zeros(len(normal)), Round(normal, _size(axes)), status)

    def from_result(self, axes: Axes, fit: SphereFit) -> tuple[Array, Round]:
        return rounds.through(axes.offset(fit.center), fit.radius / axes.unit, _size(axes))

    def distance(self, params: Array, chart: Round, point: Array) -> Array:
        return chart.distance(params, point)

    def describe(
        self, params: Array, chart: Round, axes: Axes, centroid: Array
    ) -> tuple[Array, dict[str, Any]]:
        center, radius = chart.center_and_radius(params)
        center, radius = axes.mean + center * axes.unit, radius * axes.unit
        return jnp.append(center, radius), {"center": center, "radius": radius}

    def is_unbounded(self, params: Array, chart: Round, axes: Axes) -> Array:
        return chart.curvature(params) < jnp.maximum(axes.blur[-1], FLATTEST)


def _size(axes: Axes) -> Array:
    return size_of(diagonal(axes.covariance).sum())


_fit_sphere = _Spheres().kernel()


def fit_sphere(
    points: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    method: str = "geometric",
    start: SphereFit | None = None,
) -> SphereFit:
    """Fit the sphere that minimises the weighted mean of `(|point - center| - radius)**2`.

    Points in a plane are `NOT_CONVERGED`, or `DEGENERATE` if many spheres hold them.

    Args:
        points: `(..., n, d)`, with `d` at least 2.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        method: `"geometric"`, or `"algebraic"` for Taubin's closed form, from which the other starts.
        start: an earlier result to start from instead.

    >>> fit = jaxfit.fit_sphere([[3, 0, 1], [-3, 0, 1], [0, 3, 1], [0, 0, 4], [0, 0, -2]])
    >>> print(f"{fit.center[2]:.3f} {fit.radius:.3f}")
    1.000 3.000
    """
    points, method = as_points(points), as_choice("method", method, METHODS)
    if points.shape[-1] < 2:
        raise ValueError("points has one coordinate, but a sphere needs (..., n, d) with d at least 2")
    start = as_start(start, SphereFit, points.shape[-1], method)
    return _fit_sphere(points, as_weights(weights, points.shape[-2]), start, method=method)


def fit_circle(
    points: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    method: str = "geometric",
    start: SphereFit | None = None,
) -> SphereFit:
    """`fit_sphere` of points `(..., n, 2)`.

    >>> fit = jaxfit.fit_circle([[1, 7], [2, 6], [5, 8], [7, 7], [9, 5], [3, 7]])
    >>> print(fit.center.round(4), fit.radius.round(4))
    [4.7398 2.9835] 4.7142
    """
    return fit_sphere(as_points(points, 2), weights, method=method, start=start)
