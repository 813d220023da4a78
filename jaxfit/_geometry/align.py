"""The rotation, translation and scale that carry one set of points onto another."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._fit import Determined
from jaxfit._interface.inputs import as_points, as_weights, resolution
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._kernel import WEIGHTS, Argument, staged
from jaxfit._moments.centre import Summed, moving_moments, summed
from jaxfit._moments.table import Table
from jaxfit._numerics.derivatives import divide, known, norm, sqrt
from jaxfit._numerics.double import EPS, power_of_two
from jaxfit._numerics.eigen import diagonal
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.rotation import nearest_rotation, settle
from jaxfit._numerics.triangular import cholesky, over_triangle
from jaxfit._result import static

SOURCE, TARGET = Argument("source", 2), Argument("target", 2)

_MOST_DIMENSIONS = 50  # Of a covariance, whose size is their fourth power.


class AlignFit(Determined):
    """The map `scale * rotation @ point + translation`.

    `covariance()` is of a small further turn, then the translation, then the scale if that was fitted. The
    turn is an angle in the plane, a rotation vector in space, and beyond that an angle from each axis to
    each later one.
    """

    rotation: Array
    """`(..., d, d)`, with determinant one."""
    translation: Array
    """`(..., d)`."""
    scale: Array
    _means: Array
    """Of the source and the target."""
    _spread: Array
    """The covariance of the source, in a unit of its own."""
    _source_unit: Array
    _scales: bool = static()

    _exact = ("rotation", "scale", "_means")

    @property
    def min_points(self) -> int:
        return self.translation.shape[-1]

    def apply(self, points: ArrayLike) -> Array:
        """The image `(..., n, d)` of each point."""
        return self._evaluate(AlignFit._image, (SOURCE, as_points(points, self.translation.shape[-1])))

    def distances(self, source: ArrayLike, target: ArrayLike) -> Array:
        """The distance `(..., n)` of each target from the image of its source."""
        source, target = _as_pairs(source, target, self.translation.shape[-1])
        return self._evaluate(AlignFit._distance, (SOURCE, source), (TARGET, target))

    def _arm(self, point: Array) -> Array:
        return self.scale * (self.rotation @ (point - self._means[0]))

    def _image(self, point: Array) -> Array:
        return self._means[1] + self._arm(point)

    def _distance(self, source: Array, target: Array) -> Array:
        return norm(target - self._means[1] - self._arm(source))

    def _unit_covariance(self) -> Array:
        # About the centroid, the turn, the shift and the scale are independent.
        eye = np.eye(order := len(self.translation))
        if order > _MOST_DIMENSIONS:
            raise ValueError(
                f"the points have {order} dimensions, but a covariance takes at most {_MOST_DIMENSIONS}"
            )
        planes = [(1, 2), (2, 0), (0, 1)] if order == 3 else zip(*np.triu_indices(order, 1))
        turns = np.array([np.outer(eye[j], eye[i]) - np.outer(eye[i], eye[j]) for i, j in planes])
        spread, count = self.rotation @ self._spread @ self.rotation.T, len(turns)
        information = (turns @ spread).reshape(count, -1) @ turns.reshape(count, -1).T
        information = jnp.where(self.ok, information, np.eye(count))
        root = over_triangle(jnp.eye(count), cholesky(information)) * divide(
            1, self.scale * self._source_unit
        )
        origin = -self.rotation @ self._means[0]
        growth = divide(1, sqrt(diagonal(spread).sum()) * self._source_unit)
        root = jnp.block(
            [
                [root, jnp.zeros((count, order + 1))],
                [self.scale * (turns @ origin).T @ root, jnp.eye(order), growth * origin[:, None]],
                [jnp.zeros((1, count + order)), growth[None, None]],
            ]
        )
        root = root if self._scales else root[:-1, :-1]
        return root @ root.T


class _Pairs(NamedTuple):
    """The moments of one set of rows `(source, target)`, and its rotation."""

    weight: Array
    rows: Array
    mean: Array
    units: Array
    covariance: Array
    """In those units."""
    rotation: Array
    frame: Array
    """Of the source, in which the rotated cross-covariance is diagonal."""
    firm: Array
    """For each plane of that frame, whether the data decide the turn in it."""
    status: Array
    mse: Array | None = None
    """In the target's unit, where it is known better than the covariance can give it."""

    def offset(self, row: Array) -> Array:
        return row * (1 / self.units) - self.mean * (1 / self.units)

    def scale(self, scales: bool) -> Array:
        """Between the units."""
        d = len(self.rotation)
        if not scales:
            return self.units[0] / self.units[-1]
        return divide(
            (self.rotation * self.covariance[d:, :d]).sum(), diagonal(self.covariance)[:d].sum(), 1.0
        )


def align(
    source: ArrayLike, target: ArrayLike, weights: ArrayLike | None = None, *, scale: bool = False
) -> AlignFit:
    """Minimise the weighted mean of `|scale * rotation @ source + translation - target|**2`.

    It is never a reflection. If the points leave a turn undecided, as on a line in space, it is `DEGENERATE`.

    Args:
        source: `(..., n, d)`, with `d` at least 2.
        target: `(..., n, d)`, matched row by row.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        scale: whether to fit a scale, or to keep it at one.

    >>> fit = jaxfit.align([[0, 0], [1, 0], [0, 1]], [[5, 5], [5, 7], [3, 5]], scale=True)
    >>> print(fit.scale.round(3), fit.apply([[1, 1]]).round(3))
    2.0 [[3. 7.]]
    """
    source, target = _as_pairs(source, target)
    if source.shape[-1] < 2:
        raise ValueError("source has one coordinate, but a rotation needs (..., n, d) with d at least 2")
    if not isinstance(scale, bool | np.bool_):
        raise TypeError(f"scale is {scale!r}, but must be True or False: it says whether to fit a scale")
    return _kernel(source, target, as_weights(weights, source.shape[-2]), scales=bool(scale))


def _as_pairs(source: Any, target: Any, dim: int | None = None) -> tuple[Array, Array]:
    source = as_points(source, dim, "source")
    target = as_points(target, source.shape[-1], "target")
    if source.shape[-2] != target.shape[-2]:
        raise ValueError(
            f"source has {source.shape[-2]} points and target {target.shape[-2]}, but they must be pairs"
        )
    return source, target


def _table(source: Array, target: Array, weights: Array | None) -> Table:
    return Table(
        (source, target), weights, row=lambda _, pair: jnp.concatenate([x.astype(float) for x in pair])
    )


def _solve(source: Array, target: Array, weights: Array | None, scales: bool) -> _Pairs:
    table, d = _table(source, target, weights), source.shape[-1]
    eps = np.repeat([resolution(source), resolution(target)], d)

    def one(found: Summed) -> _Pairs:
        moments = found.centred()
        sizes = (sqrt(diagonal(moments.covariance)) * moments.scale).reshape(2, d).max(1)
        units = jnp.broadcast_to(power_of_two(sizes)[:, None], (2, d)).ravel()
        covariance = moments.covariance * jnp.outer(moments.scale / units, moments.scale / units)
        rotation, frame = nearest_rotation(covariance[d:, :d])
        # Rounding one set moves the cross-covariance in a plane by its blur times the other's extent there.
        turned = frame @ rotation.T
        blur = (eps * (jnp.abs(moments.mean / units) + 2)).reshape(2, d).max(1)
        values = ((turned @ covariance[d:, :d]) * frame).sum(1)
        sides = (turned, covariance[d:, d:]), (frame, covariance[:d, :d])
        extents = jnp.array([sqrt(((f @ c) * f).sum(1)) for f, c in sides])
        margins = values - blur @ extents - blur[0] * blur[1] - 64 * EPS * (1 + jnp.sqrt(moments.rows) / 8)
        firm = jnp.where(np.eye(d, dtype=bool), True, margins[:, None] + margins > 0)
        status = flag(moments.status, ~firm.all(), Status.DEGENERATE)
        return _Pairs(
            moments.weight, moments.rows, moments.mean, units, covariance, rotation, frame, firm, status
        )

    def squared_error(fixed: tuple[_Pairs, Array], row: Array, w: Array) -> Array:
        z = fixed[0].offset(row)
        error = z[d:] - fixed[1] @ z[:d]
        return jnp.where(w > 0, w * (error @ error), 0)

    pairs = per_fit(one, table.rank, summed(table))
    if np.float64 not in (source.dtype, target.dtype):
        return pairs
    maps = per_fit(lambda pairs: pairs.scale(scales) * pairs.rotation, table.rank, pairs)
    mse = table.sum(squared_error, (pairs, maps)) * divide(1, pairs.weight)
    return pairs._replace(mse=jnp.where(has_values(pairs.status), mse, 0))


def _vary(pairs: _Pairs, source: Array, target: Array, weights: Array | None, scales: bool) -> _Pairs:
    def moved(pairs: _Pairs, products: Array) -> _Pairs:
        weight, shift, covariance = moving_moments(products, pairs.covariance)
        d = len(pairs.frame)
        turned = pairs.frame @ pairs.rotation.T
        rotation = known(
            pairs.rotation,
            turned.T @ settle(turned @ covariance[d:, :d] @ pairs.frame.T, pairs.firm) @ pairs.frame,
        )
        mean = pairs.mean + shift * pairs.units
        return pairs._replace(
            weight=pairs.weight * weight, mean=mean, covariance=covariance, rotation=rotation
        )

    table = _table(source, target, weights)
    products = table.mean_outer(
        lambda pairs, row: (jnp.append(1, pairs.offset(row)),) * 2, pairs, pairs.weight, pairs.status
    )
    return per_fit(moved, table.rank, pairs, products)


def _align(pairs: _Pairs, *_: Any, scales: bool) -> AlignFit:
    def one(pairs: _Pairs) -> AlignFit:
        d = len(pairs.frame)
        unit = pairs.units[-1]
        ratio = pairs.scale(scales)
        variances = diagonal(pairs.covariance)
        mse = variances[d:].sum() + ratio * (
            ratio * variances[:d].sum() - 2 * (pairs.rotation * pairs.covariance[d:, :d]).sum()
        )
        mse = known(jnp.maximum(mse, 0) if pairs.mse is None else pairs.mse, mse)
        scale = ratio * (unit / pairs.units[0]) if scales else jnp.ones(())
        means = pairs.mean.reshape(2, d)
        return AlignFit(
            status=pairs.status,
            mse=mse * unit * unit,
            rotation=pairs.rotation,
            translation=means[1] - scale * (pairs.rotation @ means[0]),
            scale=scale,
            _means=means,
            _spread=pairs.covariance[:d, :d],
            _source_unit=pairs.units[0],
            _scales=scales,
            _summary=jnp.array([pairs.weight, pairs.rows * d - d * (d + 1) // 2 - scales, unit, mse]),
        )

    return per_fit(one, pairs.status.ndim, pairs)


_kernel = staged(_solve, _vary, _align, SOURCE, TARGET, WEIGHTS)
