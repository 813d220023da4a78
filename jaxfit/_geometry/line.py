"""The orthogonal line in the plane, and the loss of any line."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxfit._geometry.shape import Flat, Surface, flat_fields, tilt_variance
from jaxfit._interface.inputs import as_array
from jaxfit._interface.status import has_values
from jaxfit._kernel import Argument
from jaxfit._moments.axes import Axes, axes_kernel
from jaxfit._moments.moments import Moments, as_points_or_moments
from jaxfit._numerics.derivatives import divide, known


class LineFit(Flat, Surface):
    """The line `x cos(theta) + y sin(theta) = r`. `covariance()` is of `(r, theta)`."""

    r: Array
    """The signed distance of the line from the origin."""
    theta: Array
    """The angle of the normal, with `0 <= theta < pi`."""
    direction: Array
    """The unit vector `(..., 2)` along the line."""
    _tilt: Array

    _exact = ("centroid", "direction")

    @property
    def min_points(self) -> int:
        return 2

    @property
    def normal(self) -> Array:
        """The unit vector `(cos(theta), sin(theta))`."""
        return self._evaluate(LineFit._public_normal)

    @property
    def slope(self) -> Array:
        """The slope of `y = slope * x + intercept`; infinite if the line is vertical."""
        return self._evaluate(LineFit._slope)

    @property
    def intercept(self) -> Array:
        """The intercept of `y = slope * x + intercept`; infinite if the line is vertical."""
        return self._evaluate(LineFit._intercept)

    def slope_intercept_covariance(self, *, absolute_sigma: bool | None = None) -> Array:
        """The covariance `(..., 2, 2)` of `(slope, intercept)`, scaled as `covariance()` is."""
        return self._evaluate(LineFit._slope_covariance, absolute_sigma=self._trusts(absolute_sigma))

    def _normal(self) -> Array:
        x, y = self.direction
        return jnp.where((x > 0) & (self.theta > 0), jnp.array([0 - y, x]), jnp.array([y, 0 - x]))

    def _public_normal(self) -> Array:
        normal = self._normal()  # Where theta wrapped to zero, so does its sine.
        return known(jnp.where(self.theta == 0, np.array([1.0, 0.0]), normal), normal)

    def _slope(self) -> Array:
        return divide(self.direction[1], self.direction[0], jnp.inf)

    def _intercept(self) -> Array:
        (x, y), (dx, dy) = self.centroid, self.direction
        return divide(y * dx - x * dy, dx, jnp.where(x > 0, -jnp.inf, jnp.inf))

    def _residual(self, point: Array) -> Array:
        return (point - self.centroid) @ self._normal()

    def _project(self, point: Array) -> Array:
        return point - self._residual(point) * self._normal()

    def _unit_covariance(self) -> Array:
        # The line shifts and turns independently about its centroid, which is `arm` along it from its foot.
        (x, y), (cos, sin) = self.centroid, self._normal()
        arm = jnp.array([y * cos - x * sin, 1])
        return divide(self._tilt, self._unit() ** 2) * jnp.outer(arm, arm) + np.diag([1, 0])

    def _leverage(self, point: Array) -> Array:
        return 1 + self._tilt * divide((point - self.centroid) @ self.direction, self._unit()) ** 2

    def _slope_covariance(self, absolute_sigma: bool) -> Array:
        arm, cos2 = jnp.array([1, -self.centroid[0]]), self.direction[0] ** 2
        unit = divide(self._tilt, self._unit() ** 2) * jnp.outer(arm, arm) + cos2 * np.diag([0, 1])
        return self._with_noise(absolute_sigma, lambda noise: divide(noise * unit, cos2 * cos2, jnp.inf))

    def _closed(self, dtype: DTypeLike) -> Self:
        # Wrap after rounding, which can carry an angle just short of pi up to it or beyond.
        wraps = self.theta.astype(dtype) >= np.asarray(np.pi, dtype)
        theta = known(jnp.where(wraps, 0, self.theta), self.theta)
        return super(LineFit, self._replace(theta=theta, r=jnp.where(wraps, -self.r, self.r)))._closed(dtype)


def line_fields(axes: Axes, direction: Array, mse: Array) -> dict[str, Any]:
    """The fields of the line through the mean whose `direction` has its last non-zero component positive."""
    tilt = tilt_variance(*axes.principal()[1])
    return flat_fields(axes, 1, mse) | placement(axes.mean, direction) | {"_tilt": tilt}


def placement(point: Array, direction: Array) -> dict[str, Any]:
    """The fields that say where such a line through a point lies."""
    x, y = direction
    normal = jnp.where(x > 0, jnp.array([-y, x]), jnp.array([y, 0 - x]))
    return {"r": point @ normal, "theta": _angle(*normal), "direction": direction}


def _angle(cos: Array, sin: Array) -> Array:
    """`atan2` on the upper half of the unit circle, by a series, since XLA's does not vectorise."""
    run = jnp.abs(cos)
    tan = jnp.minimum(run, sin) / (1 + jnp.maximum(run, sin))  # Of half the angle to the nearest axis.
    series = jnp.zeros(())
    for power in range(41, 0, -2):
        series = 2 / power - tan * tan * series
    acute = jnp.where(sin <= run, tan * series, np.pi / 2 - tan * series)
    return known(jnp.where(cos < 0, np.pi - acute, acute), jnp.arctan2(sin, cos))


def fit_line(points: ArrayLike | Moments, weights: ArrayLike | None = None) -> LineFit:
    """Fit the line that minimises the weighted mean squared orthogonal distance to 2-D points.

    With `D1 = (<x,x> + <y,y>) / 2`, `D2 = (<x,x> - <y,y>) / 2`, `D3 = <x,y>` and `R = hypot(D2, D3)`,
    the line passes through the centroid at `theta = (atan2(D3, D2) + pi) / 2`, and `mse` is `D1 - R`.

    Args:
        points: `(..., n, 2)`, or their `Moments`.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.

    >>> fit = jaxfit.fit_line([[0, 1], [1, 3], [2, 5]])
    >>> print(f"{fit.slope:.3f} {fit.intercept:.3f} {fit.ok}")
    2.000 1.000 True
    """
    points, weights, _ = as_points_or_moments(points, weights, dim=2)
    return _fit_line(points, weights)


@axes_kernel()
def _fit_line(axes: Axes) -> LineFit:
    frame, covariance, status = axes.split(1)
    return LineFit(status=status, **line_fields(axes, frame[0], covariance[1, 1]))


def line_mse(
    r: ArrayLike, theta: ArrayLike, points: ArrayLike | Moments, weights: ArrayLike | None = None
) -> Array:
    """The weighted mean squared distance `D(r, theta)` of points from `x cos(theta) + y sin(theta) = r`.

    `D = D1 + R cos(2 theta - phi) + (r - mean(x) cos(theta) - mean(y) sin(theta))**2`, in the terms of
    `fit_line` and with `phi = atan2(D3, D2)`. An empty or invalid set gives NaN, with zero gradient.

    Args:
        r: `(...)`.
        theta: `(...)`. The points are read once, however many lines broadcast against them.
        points: `(..., n, 2)`, or their `Moments`.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.

    >>> print(f"{jaxfit.line_mse(1, 0, [[0, 5], [4, 7]]):.3f}")
    5.000
    """
    points, weights, _ = as_points_or_moments(points, weights, dim=2)
    return _line_mse(points, weights, as_array("r", r), as_array("theta", theta))


@axes_kernel(Argument("r", 0, is_data=False), Argument("theta", 0, is_data=False))
def _line_mse(axes: Axes, r: Array, theta: Array) -> Array:
    valid = has_values(axes.status) & jnp.isfinite(r) & jnp.isfinite(theta)
    r, theta = (jnp.where(valid, x.astype(float), 0) for x in (r, theta))
    normal = jnp.array([jnp.cos(theta), jnp.sin(theta)])
    loss = variance_across(axes, normal) * axes.unit * axes.unit + (r - axes.mean @ normal) ** 2
    return jnp.where(valid, loss, jnp.nan)


def variance_across(axes: Axes, normal: Array) -> Array:
    """`D1 + R cos(2 theta - phi)` in the axes' unit, as a sum of squares in which nothing cancels."""
    turned = axes.frame @ normal
    return turned @ axes.covariance @ turned
