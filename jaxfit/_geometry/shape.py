"""What all fitted shapes share."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._fit import Determined
from jaxfit._interface.inputs import as_points
from jaxfit._kernel import POINTS
from jaxfit._moments.axes import Axes
from jaxfit._numerics.derivatives import divide


class Shape(Determined):
    """A shape fitted to points. If it is `DEGENERATE`, its covariance is infinite."""

    def distances(self, points: ArrayLike) -> Array:
        """The distance `(..., n)` of each point from the shape."""
        return self._on_points(type(self)._distance, points)

    def project(self, points: ArrayLike) -> Array:
        """The nearest point `(..., n, d)` of the shape to each point."""
        return self._on_points(type(self)._project, points)

    def stderr_at(self, points: ArrayLike, *, absolute_sigma: bool | None = None) -> Array:
        """The standard error `(..., n)` of the shape's position across itself, nearest each point."""
        return self._on_points(Shape._stderr_at, points, absolute_sigma=self._trusts(absolute_sigma))

    def _on_points(self, method: Callable[..., Array], points: ArrayLike, **options: Any) -> Array:
        return self._evaluate(method, (POINTS, as_points(points, self._dimension())), **options)

    def _dimension(self) -> int:
        raise NotImplementedError

    def _distance(self, point: Array) -> Array:
        raise NotImplementedError

    def _project(self, point: Array) -> Array:
        raise NotImplementedError


class Surface(Shape):
    """A shape with two sides."""

    def residuals(self, points: ArrayLike) -> Array:
        """The signed distance `(..., n)` of each point, positive on the side that the normal points to."""
        return self._on_points(type(self)._residual, points)

    def _residual(self, point: Array) -> Array:
        raise NotImplementedError

    def _distance(self, point: Array) -> Array:
        return jnp.abs(self._residual(point))


class Flat(Shape):
    """A line, plane or subspace through the centroid of its points."""

    centroid: Array
    """The weighted mean `(..., d)` of the points."""

    def _dimension(self) -> int:
        return self.centroid.shape[-1]


def flat_fields(axes: Axes, dim: int, left_out: Array) -> dict[str, Any]:
    """The fields of a `Flat` of `dim` dimensions that leaves out this much variance, in the axes' unit."""
    dof = (axes.rows - dim - 1) * (len(axes.mean) - dim)
    summary = jnp.array([axes.weight, dof, axes.unit, left_out])
    return {"centroid": axes.mean, "mse": left_out * axes.unit * axes.unit, "_summary": summary}


def tilt_variance(along: Array, across: Array) -> Array:
    """The variance of the tilt of a fitted axis, under unit noise in each coordinate of unit total weight.

    Noise accounts for `across` of the variance `along` the axis, and only the rest is a lever.
    """
    return divide(along, (along - across) ** 2)
