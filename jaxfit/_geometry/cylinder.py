"""Cylinders: circles, seen along the right direction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._geometry import rounds
from jaxfit._geometry.curved import Cloud, Curved, Family, Start, as_start, spread
from jaxfit._geometry.rounds import FLATTEST, Round, size_of
from jaxfit._interface.inputs import as_points, as_weights
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._moments.axes import Axes, positive
from jaxfit._moments.gram import Sums, weighted_sums
from jaxfit._numerics.batches import in_parts_on_cpu
from jaxfit._numerics.derivatives import divide, norm
from jaxfit._numerics.eigen import complement, eigh, symmetric
from jaxfit._numerics.loops import per_fit, per_row

_DIRECTIONS, _CANDIDATES = 125, 4
_HOPELESS = 30  # A candidate is dropped if its algebraic error is so many times the best.
_PAIRS = [(i, j) for i in range(3) for j in range(i, 3)]


class CylinderFit(Curved):
    """A cylinder without ends. `covariance()` is of `point`, `axis`, then the radius."""

    point: Array
    """The point `(..., 3)` of the axis that is nearest to the centroid of the points."""
    axis: Array
    """A unit vector `(..., 3)`."""
    radius: Array

    _exact = ("point", "axis", "radius")

    def _dimension(self) -> int:
        return 3

    def _outward(self, point: Array) -> Array:
        return point - self.point - (point - self.point) @ self.axis * self.axis

    def _residual(self, point: Array) -> Array:
        return norm(self._outward(point)) - self.radius

    def _slopes(self, point: Array) -> Array:
        normal = divide(self._outward(self._project(point)), self.radius)
        return -jnp.hstack([normal, (point - self.point) @ self.axis * normal, 1])

    def _project(self, point: Array) -> Array:
        outward = self._outward(point)
        return point - outward + self.radius * divide(outward, norm(outward), _frame(self.axis)[0])


class _Chart(NamedTuple):
    """Two parameters tilt the frame, whose last row is the axis. Three more are those of the circle."""

    frame: Array
    circle: Round


def _tilted(tilt: Array, z: Array) -> Array:
    """`z` in a frame that is turned by twice the arctangent of `tilt`, and so needs no square root."""
    mirror = jnp.append(tilt, 1)
    return z - mirror * ((mirror @ z) * (2 / (mirror @ mirror)))


def _frame(axis: Array) -> Array:
    """Orthonormal rows, of which the last is along the axis."""
    return jnp.vstack([complement(axis), axis])


def _spiral(count: int) -> np.ndarray:
    """The coordinate axes, and a spiral that covers a hemisphere evenly."""
    height, turn = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    width = np.sqrt(1 - height**2)
    return np.vstack([np.eye(3), np.stack([width * np.cos(turn), width * np.sin(turn), height], -1)])


def _seen_along(direction: Array, axes: Axes, covariance: Array) -> tuple[Array, Array, Array]:
    """The frame, size and covariance of the lifted circle, from the covariance of the monomials."""
    frame, across = _frame(direction), np.eye(3) - jnp.outer(direction, direction)
    size = size_of(axes.variances @ (1 - direction**2))
    square = jnp.array([across[i, j] * (1 + (i != j)) for i, j in _PAIRS]) * (0.5 / size)
    lift = jnp.block([[square, jnp.zeros(3)], [jnp.zeros((2, 6)), frame[:2]]])
    return frame, size, lift @ symmetric(covariance) @ lift.T


def _rough_error(fixed: tuple[Axes, Array], direction: Array) -> Array:
    """Taubin's error, for the circle that a regression of the first lifted coordinate gives."""
    (square, *_), (u, xx, xy), (v, _, yy) = symmetric(_seen_along(direction, *fixed)[2])
    det = xx * yy - xy * xy
    a, b = yy * u - xy * v, xx * v - xy * u
    return jnp.abs(divide(det * (square * det - a * u - b * v), det * det + a * a + b * b))


def _promising(axes: Axes, covariance: Array) -> Array:
    """The best of many directions, and the best that are well apart from it and from each other."""
    # Every other one is stretched as the points are, since a long cylinder's axis must be hit more closely.
    spiral, rank, chosen = _spiral(_DIRECTIONS), axes.status.ndim, []
    stretch = jnp.where(np.arange(len(spiral))[:, None] % 2, jnp.sqrt(axes.variances)[..., None, :] + 1e-9, 1)
    directions = spiral * stretch / jnp.linalg.norm(spiral * stretch, axis=-1, keepdims=True)
    errors = per_row(_rough_error, rank, (axes, covariance), directions)
    for _ in range(_CANDIDATES):
        chosen.append(errors.argmin(-1))
        errors = jnp.where(jnp.abs(jnp.asarray(spiral)[chosen[-1]] @ spiral.T) > 0.94, jnp.inf, errors)
    return jnp.take_along_axis(directions, jnp.stack(chosen, -1)[..., None], -2)


def _candidate(direction: Array, axes: Axes, covariance: Array) -> tuple[Array, _Chart]:
    frame, size, lifted = _seen_along(direction, axes, covariance)
    variances, normals = eigh(lifted)
    return jnp.abs(variances[2]), _Chart(frame @ axes.frame, Round(normals[2], size))


class _Cylinders(Family):
    result = CylinderFit

    def start(self, cloud: Cloud) -> Start:
        """Candidates, on a leading axis. The monomials are taken in the principal frame."""

        def monomials(axes: Axes, point: Array) -> Array:
            z = axes.frame @ axes.offset(point)
            return jnp.append(jnp.array([z[i] * z[j] for i, j in _PAIRS]), z)

        rank = cloud.table.rank
        sums = weighted_sums(cloud.table.map(monomials, cloud.axes).weighed_against(cloud.axes.weight))
        fixed = cloud.axes, per_fit(Sums.mean_and_covariance, rank, sums)[1]
        directions = in_parts_on_cpu(_promising, fixed, rank, cloud.axes.status.size // 1024)
        errors, charts = per_fit(
            _candidate, rank + 1, jnp.moveaxis(directions, -2, 0), *jax.tree.map(lambda x: x[None], fixed)
        )
        is_hopeless = (errors > _HOPELESS * errors.min(0) + 1e-12) & has_values(cloud.axes.status)
        is_line = cloud.axes.variances[..., 1] <= cloud.axes.blur[..., 1] ** 2
        status = flag(flag(cloud.axes.status, is_line, Status.DEGENERATE), is_hopeless, Status.EMPTY)
        return Start(jnp.zeros((*status.shape, 5)), charts, status)

    def from_result(self, axes: Axes, fit: CylinderFit) -> tuple[Array, _Chart]:
        frame = _frame(fit.axis)
        size = size_of((frame[:2] @ spread(axes) * frame[:2]).sum())
        params, circle = rounds.through(frame[:2] @ axes.offset(fit.point), fit.radius / axes.unit, size)
        return jnp.append(np.zeros(2), params), _Chart(frame, circle)

    def distance(self, params: Array, chart: _Chart, point: Array) -> Array:
        return chart.circle.distance(params[2:], _tilted(params[:2], chart.frame @ point)[:2])

    def describe(
        self, params: Array, chart: _Chart, axes: Axes, centroid: Array
    ) -> tuple[Array, dict[str, Any]]:
        center, radius = chart.circle.center_and_radius(params[2:])
        point, axis = (_tilted(params[:2], z) @ chart.frame for z in (jnp.append(center, 0), np.eye(3)[2]))
        axis, radius = positive(axis, jnp.asarray(1e-9)), radius * axes.unit
        point = axes.mean + point * axes.unit + (centroid - axes.mean) @ axis * axis
        return jnp.hstack([point, axis, radius]), {"point": point, "axis": axis, "radius": radius}

    def is_unbounded(self, params: Array, chart: _Chart, axes: Axes) -> Array:
        return chart.circle.curvature(params[2:]) < jnp.maximum(axes.blur[-1], FLATTEST)


_fit_cylinder = _Cylinders().kernel()


def fit_cylinder(
    points: ArrayLike, weights: ArrayLike | None = None, *, start: CylinderFit | None = None
) -> CylinderFit:
    """Fit the cylinder that minimises the weighted mean squared orthogonal distance to points.

    The search descends from the four most promising of 128 directions, and keeps the best minimum.

    Args:
        points: `(..., n, 3)`.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        start: an earlier result, to descend from that alone.

    >>> turn = np.arange(20.0)
    >>> fit = jaxfit.fit_cylinder(np.stack([2 * np.cos(turn), 2 * np.sin(turn), turn / 4], -1))
    >>> print(f"{fit.axis[2]:.3f} {fit.radius:.3f}")
    1.000 2.000
    """
    points = as_points(points, 3)
    return _fit_cylinder(
        points, as_weights(weights, points.shape[-2]), as_start(start, CylinderFit, 3), method="geometric"
    )
