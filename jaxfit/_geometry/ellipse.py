"""Ellipses, as the images of the unit circle under a symmetric matrix `M`, which is smooth through circles.

The signed distance of `z` from a convex curve is the largest `n . z - h(n)` over unit vectors `n`, where
`h(n) = |M n|` is how far the curve reaches along `n`. The best `n` is the normal at the nearest point.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._geometry.curved import METHODS, Curved, Lifting, Start, as_start, plane_normal, spread
from jaxfit._interface.inputs import as_choice, as_points, as_weights
from jaxfit._interface.status import Status, flag
from jaxfit._moments.axes import Axes
from jaxfit._numerics.derivatives import divide, inverse_sqrt, known, sqrt
from jaxfit._numerics.eigen import eigh
from jaxfit._numerics.triangular import cholesky, over_triangle


class EllipseFit(Curved):
    """An ellipse. `covariance()` is of the centre, the semi-axes, then the angle."""

    center: Array
    """`(..., 2)`."""
    semi_axes: Array
    """`(..., 2)`, the major first."""
    angle: Array
    """Of the major axis from the x axis, with `0 <= angle < pi`. A circle's is arbitrary."""
    _form: Array
    """The entries of `M`, in the fit's unit."""

    _exact = ("center", "_form")

    def _dimension(self) -> int:
        return self.center.shape[-1]

    def _residual(self, point: Array) -> Array:
        return _distance(self._form, divide(point - self.center, self._unit())) * self._unit()

    def _project(self, point: Array) -> Array:
        return point - self._residual(point) * _normal(self._form, divide(point - self.center, self._unit()))

    def _slopes(self, point: Array) -> Array:
        normal = _normal(self._form, divide(point - self.center, self._unit()))
        cos, sin = (jnp.cos(self.angle), jnp.sin(self.angle))
        a, b = divide(self.semi_axes, self._unit())
        u, v = jnp.array([[cos, sin], [-sin, cos]]) @ normal
        turn = (a * a - b * b) * u * v * self._unit()
        return -jnp.append(
            normal, divide(jnp.array([a * u * u, b * v * v, turn]), sqrt((a * u) ** 2 + (b * v) ** 2))
        )

    def _closed(self, dtype: Any) -> Any:
        wraps = self.angle.astype(dtype) >= np.asarray(np.pi, dtype)
        return super(
            EllipseFit, self._replace(angle=known(jnp.where(wraps, 0, self.angle), self.angle))
        )._closed(dtype)


def _matrix(form: Array) -> Array:
    return jnp.array([[form[0], form[1]], [form[1], form[2]]])


def _gap(form: Array, z: Array, normal: Array) -> Array:
    reach = _matrix(form) @ normal
    return normal @ z - sqrt(reach @ reach)


@jax.custom_jvp
def _normal(form: Array, z: Array) -> Array:
    # Along the axes it is (x / (t + c), y / t), where c = a**2 - b**2 and (a x / (t + c), b y / t) has length
    # one. The reciprocal of that length is concave and nearly straight, so Newton's method climbs to t.
    squares, frame = eigh(_matrix(form) @ _matrix(form))
    along = frame @ z
    squares = jnp.maximum(squares, 2.0**-200)
    nudge = 2.0**-56 * jnp.sqrt(squares[0])
    along += jnp.where(along < 0, -nudge, nudge)
    c, (u, v) = squares[0] - squares[1], along * along * squares
    high = jnp.sqrt(u + v)
    t = jnp.maximum(jnp.sqrt(v), high - c)
    for _ in range(6):  # It is slow only by the cusps of the evolute, so bisect the logarithm first.
        middle = jnp.sqrt(t * high)
        is_low = u * middle**2 + v * (middle + c) ** 2 > (middle * (middle + c)) ** 2
        t, high = jnp.where(is_low, middle, t), jnp.where(is_low, high, middle)
    for _ in range(4):
        inverse = 1 / (t * (t + c))
        p, q = t * inverse, (t + c) * inverse
        square = u * p * p + v * q * q
        t += (jnp.sqrt(square) - 1) * square / (u * p**3 + v * q**3)
    normal = along * jnp.array([t, t + c]) / jnp.maximum(jnp.abs(along[0]) * t, jnp.abs(along[1]) * (t + c))
    return normal * inverse_sqrt(normal @ normal) @ frame


@_normal.defjvp
def _normal_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The gap is stationary in the angle, and curves in it by the distance plus the radius of curvature.
    (form, z), normal = primals, _normal(*primals)
    tangent, reach = jnp.array([-normal[1], normal[0]]), _matrix(form) @ normal
    _, push = jax.jvp(lambda *xs: jax.grad(_gap, 2)(*xs, normal) @ tangent, primals, tangents)
    radius = divide((form[0] * form[2] - form[1] ** 2) ** 2, sqrt(reach @ reach) ** 3)
    return normal, tangent * (push * divide(1, _gap(form, z, normal) + radius))


@jax.custom_jvp
def _distance(form: Array, z: Array) -> Array:
    return _gap(form, z, _normal(form, z))


@_distance.defjvp
def _distance_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    normal = _normal(*primals)  # At a maximum, its own turning changes nothing.
    return jax.jvp(lambda form, z: _gap(form, z, normal), primals, tangents)


def _root(matrix: Array) -> Array:
    """The entries of the square root of a positive definite matrix."""
    det = sqrt(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] ** 2)
    entries = jnp.array([matrix[0, 0] + det, matrix[0, 1], matrix[1, 1] + det])
    return divide(entries, sqrt(entries[0] + entries[2]))


def _whitening(axes: Axes) -> Array:
    """The triangle of the mean outer product of the gradients of `(x**2, x y, y**2)`."""
    (xx, xy), (_, yy) = spread(axes) + 1e-15 * np.eye(2)
    return cholesky(jnp.array([[4 * xx, 2 * xy, 0], [2 * xy, xx + yy, 2 * xy], [0, 2 * xy, 4 * yy]]))


class _Ellipses(Lifting):
    """The parameters are the centre and the entries of `M`."""

    result = EllipseFit

    def lift(self, axes: Axes, z: Array) -> Array:
        (xx, xy), (_, yy) = jnp.outer(z, z) - spread(axes)
        return jnp.append(over_triangle(jnp.array([xx, xy, yy]), _whitening(axes)), z)

    def from_plane(self, axes: Axes, lifted: Axes) -> Start:
        normal, status = plane_normal(axes, lifted)
        a, b, c = over_triangle(jnp.eye(3), _whitening(axes)) @ normal[:3]
        quadric, det = _matrix(jnp.array([a, b / 2, c])), a * c - b * b / 4
        # A parabola or a hyperbola gives way to the ellipse that has the moments of the points.
        is_ellipse = det > 1e-12 * (a + c) ** 2
        inverse = _matrix(jnp.array([c, -b / 2, a])) / jnp.where(is_ellipse, det, 1)
        center = -inverse @ normal[3:] / 2
        level = (quadric * (spread(axes) + jnp.outer(center, center))).sum()
        square = jnp.where(is_ellipse, level * inverse, 2 * spread(axes) + 1e-6 * np.eye(2))
        params = jnp.append(jnp.where(is_ellipse, center, 0), _root(square))
        return Start(
            params, None, flag(status, ~is_ellipse & (status == Status.OK.value), Status.NOT_CONVERGED)
        )

    def from_result(self, axes: Axes, fit: EllipseFit) -> tuple[Array, None]:
        return jnp.append(axes.offset(fit.center), fit._form * (fit._unit() / axes.unit)), None

    def distance(self, params: Array, chart: None, point: Array) -> Array:
        return _distance(params[2:], point - params[:2])

    def describe(
        self, params: Array, chart: None, axes: Axes, centroid: Array
    ) -> tuple[Array, dict[str, Any]]:
        xx, xy, yy = params[2:] * jnp.where(params[2] + params[4] < 0, -1, 1)
        half = sqrt(((xx - yy) / 2) ** 2 + xy**2)
        semi_axes = jnp.array([(xx + yy) / 2 + half, jnp.abs((xx + yy) / 2 - half)]) * axes.unit
        is_round = half <= axes.blur[0]
        angle = jnp.arctan2(jnp.where(is_round, 0, 2 * xy), jnp.where(is_round, 1, xx - yy)) / 2
        angle = jnp.where(angle < 0, angle + np.pi, angle)
        center = axes.mean + params[:2] * axes.unit
        fields = {"center": center, "semi_axes": semi_axes, "angle": angle, "_form": params[2:]}
        return jnp.hstack([center, semi_axes, angle]), fields

    def is_unbounded(self, params: Array, chart: None, axes: Axes) -> Array:
        return jnp.abs(params[2:]).max() * jnp.maximum(axes.blur[-1], 1e-5) > 1


_fit_ellipse = _Ellipses().kernel()


def fit_ellipse(
    points: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    method: str = "geometric",
    start: EllipseFit | None = None,
) -> EllipseFit:
    """Fit the ellipse that minimises the weighted mean squared orthogonal distance to points.

    Where a parabola or a hyperbola fits better than any ellipse, the fit is `NOT_CONVERGED`.

    Args:
        points: `(..., n, 2)`.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        method: `"geometric"`, or `"algebraic"` for Taubin's closed form, from which the other starts.
        start: an earlier result to start from instead.

    >>> fit = jaxfit.fit_ellipse([[5, 0], [-5, 0], [0, 2.5], [0, -2.5], [3, 2], [4, -1.5]])
    >>> print(fit.semi_axes.round(3))
    [5.  2.5]
    """
    points, method = as_points(points, 2), as_choice("method", method, METHODS)
    return _fit_ellipse(
        points, as_weights(weights, points.shape[-2]), as_start(start, EllipseFit, 2, method), method=method
    )
