"""The line through points with errors of their own in both coordinates.

A point with covariance `S` lies `e = n . z - r` from the line, and `e` has variance `n . S n`. York's line
minimises the sum of `e**2 / (n . S n)`, which has no preferred axis and does not depend on the length of `n`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._geometry.line import LineFit, placement
from jaxfit._interface.inputs import as_array, as_points, as_weights, resolution
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._iterative.derivative import vary
from jaxfit._iterative.marquardt import Minimum, Settings, minimise
from jaxfit._iterative.objective import Objective
from jaxfit._kernel import POINTS, WEIGHTS, Argument, staged
from jaxfit._moments.axes import positive
from jaxfit._moments.centre import Centred, Summed, summed
from jaxfit._moments.table import Table
from jaxfit._numerics.derivatives import divide, inverse_sqrt, norm, sqrt
from jaxfit._numerics.double import EPS, power_of_two
from jaxfit._numerics.eigen import diagonal
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.queues import redo

_SOFTENINGS = np.array([1e-1, 1e-2, 1e-3, 1e-4, 1e-6, 0])
_ANGLES = np.arange(16) * np.pi / 16
_TRIALS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], -1).round(12)


class YorkFit(LineFit):
    """A `LineFit` whose uncertainty comes from `sigma`. Its `centroid` is where the line is known best."""

    mswd: Array
    """The mean square weighted deviation, or reduced chi-squared. It is near one if `sigma` is right."""
    steps: Array
    """How many steps were tried."""

    def _knows_noise(self) -> bool:
        return True

    def _deviations(self, *args: Any) -> Array:
        sigma, rho = (x.astype(float) for x in args[2:])
        x, y = jnp.unstack(sigma * self.direction[..., None, ::-1], axis=-1)
        return sqrt(x * x + y * y - 2 * rho * x * y + 4 * EPS * (sigma * sigma).sum(-1))


class _Chart(NamedTuple):
    """The lines `(normal + params[0] turn) . z = offset + params[1]`, for `z = (point - mean) / units`."""

    mean: Array
    units: Array
    normal: Array
    turn: Array
    offset: Array
    noise: Array
    """The unit of `sigma / units`."""
    softening: Array
    """How far correlations are drawn toward zero, while the line is sought."""

    def line(self, params: Array) -> tuple[Array, Array]:
        return self.normal + params[0] * self.turn, self.offset + params[1]

    def point(self, row: tuple) -> tuple[Array, Array]:
        """`z`, and its covariance."""
        point, sigma, rho = row
        rho = rho * (1 - self.softening)
        x, y = sigma * jnp.ones(2) * (1 / (self.units * self.noise))
        return (point - self.mean) * (1 / self.units), jnp.array([[x * x, rho * x * y], [rho * x * y, y * y]])


def _variance(normal: Array, covariance: Array) -> Array:
    """Across a line. It is never quite zero, even along an error that has only one direction."""
    (xx, xy), (_, yy), (x, y) = *covariance, normal
    floor = EPS**2 * (x * x + y * y)
    return (x * x * (1 + 4 * EPS) + floor) * xx + (2 * x * y) * xy + (y * y * (1 + 4 * EPS) + floor) * yy


def _error(params: Array, chart: _Chart, row: tuple) -> tuple[Array, Array]:
    z, covariance = chart.point(row)
    at_start = chart.normal @ z - chart.offset  # What cancels does not change from step to step.
    error = at_start + params[0] * (chart.turn @ z) - params[1]
    return error * inverse_sqrt(_variance(chart.line(params)[0], covariance)), jnp.zeros(())


def _checked(_: None, row: tuple) -> Array:
    point, sigma, rho = (x.astype(float) for x in row)
    is_valid = (sigma >= 0).all() & (sigma > 0).any() & (sigma < jnp.inf).all() & (jnp.abs(rho) <= 1)
    return jnp.where(is_valid, point, jnp.nan)


def _whitened(found: Summed) -> tuple[Centred, _Chart]:
    """A chart in which the points are round. Its normal is that of the regression of y on x."""
    moments = found.centred()
    sizes = power_of_two(sqrt(diagonal(moments.covariance)))
    (xx, xy), (_, yy) = moments.covariance / jnp.outer(sizes, sizes) + 1e-14 * np.eye(2)
    normal = jnp.array([-xy / xx, 1]) * inverse_sqrt(jnp.maximum(yy - xy * xy / xx, 1e-14))
    turn, one = jnp.array([inverse_sqrt(xx), 0]), jnp.ones(())
    return moments, _Chart(moments.mean, sizes * moments.scale, normal, turn, 0 * one, one, 0 * one)


def _best_of_fan(objective: Objective, chart: _Chart) -> _Chart:
    def trials(chart: _Chart, row: tuple) -> Array:
        z, covariance = chart.point(row)
        normals = _TRIALS @ jnp.array([chart.normal, chart.turn])
        weight = 1 / jax.vmap(_variance, (0, None))(normals, covariance)
        return jnp.array([weight, weight * (normals @ z), weight * (normals @ z) ** 2])

    total, first, second = jnp.unstack(objective.mean(trials, chart), axis=-2)
    offsets = divide(first, total)
    best = jnp.argmin(second * (1 + 64 * EPS) - offsets * first, -1)
    cos, sin = jnp.split(jnp.asarray(_TRIALS)[best], 2, -1)
    normal, turn = cos * chart.normal + sin * chart.turn, cos * chart.turn - sin * chart.normal
    return chart._replace(
        normal=normal, turn=turn, offset=jnp.take_along_axis(offsets, best[..., None], -1)[..., 0]
    )


def _solve(
    points: Array, weights: Array | None, sigma: Array, rho: Array, steps: int
) -> tuple[Centred, _Chart, Minimum]:
    rows = points, sigma, rho
    table = Table(rows, weights, row=_checked)
    moments, chart = per_fit(_whitened, table.rank, summed(table))
    objective = Objective(rows, weights, None, moments.weight, moments.status, _error)
    noise, tight = objective.mean(
        lambda c, row: ((row[1] / c.units).sum(), 1.0 * (jnp.abs(row[2]) > 0.9)), chart
    )
    is_tight = (tight > 0) & (steps > 0)
    chart = chart._replace(noise=power_of_two(noise), softening=jnp.where(is_tight, _SOFTENINGS[0], 0))

    # Errors that rival the spread can give the cost several minima. Then start from the best of a fan.
    is_blurred = (chart.noise > 1 / 2) | (jnp.abs(chart.normal[..., 1]) < 2)
    chart = redo(is_blurred & has_values(moments.status), _best_of_fan, (objective, chart), chart)

    settings = Settings(steps, points.dtype == np.float64, 1e-6, reach=1.0)
    found = _by_stages(dataclasses.replace(objective, shared=chart), is_tight, settings)
    return moments, chart._replace(softening=jnp.zeros(is_tight.shape)), found


def _by_stages(objective: Objective, is_tight: Array, settings: Settings) -> Minimum:
    """Each tight correlation puts a ridge in the cost, where the line runs along that point's error.

    Fits that have one approach their own cost through smoother ones, while the others wait for the last.
    """
    last = len(_SOFTENINGS) - 1

    def descend(stage: Array, found: Minimum) -> Minimum:
        chart = objective.shared._replace(softening=jnp.where(is_tight, jnp.asarray(_SOFTENINGS)[stage], 0))
        status = flag(objective.status, ~is_tight & (stage < last), Status.EMPTY)
        return minimise(dataclasses.replace(objective, shared=chart, status=status), found.params, settings)

    cost, params = jnp.zeros(is_tight.shape), jnp.zeros((*is_tight.shape, 2))
    blank = Minimum(params, cost, params[..., None] * np.eye(2), params, *[cost.astype(jnp.int32)] * 2)
    return lax.fori_loop(jnp.where(is_tight.any(), 0, last), last + 1, descend, blank)


def _vary(solved: tuple, points: Array, weights: Array | None, sigma: Array, rho: Array, steps: int) -> tuple:
    moments, chart, found = solved
    objective = Objective((points, sigma, rho), weights, chart, moments.weight, found.status, _error)
    return moments, chart, vary(found, objective)


def _levers(fixed: tuple[Array, _Chart], row: tuple) -> tuple[Array, Array]:
    """The terms of the information in the line, and of the true curvature of the cost as the line turns.

    The levers of the first are the points, slid onto the line along their errors. Those of the second slide
    twice as far.
    """
    params, chart = fixed
    (normal, offset), (z, covariance) = chart.line(params), chart.point(row)
    along = jnp.array([normal[1], -normal[0]]) / (normal @ normal)
    error, weight = normal @ z - offset, 1 / _variance(normal, covariance)
    slide = error * weight * (normal @ covariance @ along)
    place, beyond = z @ along - slide, z @ along - 2 * slide
    bend = beyond**2 - error**2 * weight * (along @ covariance @ along)
    information = jnp.array([weight, weight * place, weight * place**2, error**2])
    return information, weight * jnp.array([beyond, bend])


def _fit_york(
    solved: tuple, points: Array, weights: Array | None, sigma: Array, rho: Array, steps: int
) -> YorkFit:
    def one(
        count: Array, chart: _Chart, found: Minimum, weight: Array, means: Array, bends: Array
    ) -> YorkFit:
        normal, offset = chart.line(found.params)
        along, place = jnp.array([normal[1], -normal[0]]), divide(means[1], means[0])
        centroid = chart.mean + (offset * normal / (normal @ normal) + place * along) * chart.units
        stretch, unit = norm(along * chart.units), chart.units.max()
        direction = positive(along * chart.units / stretch, jnp.asarray(4 * EPS))
        # In data units, a point's distance from the line is its error times this.
        length = chart.units[0] / stretch * chart.units[1]
        squares, information = found.cost / chart.noise**2, means[0] / chart.noise**2
        cost = divide(squares, information) * (length / unit) ** 2
        lever = divide(means[2], means[0]) - place**2
        blur = 8 * resolution(points) * (4 + jnp.abs(chart.mean).max() / unit)
        curvature = divide(bends[1], means[0]) - divide(bends[0], means[0]) ** 2
        is_tied = curvature < jnp.minimum(blur, 0.01) * lever
        return YorkFit(
            status=jnp.where(is_tied & has_values(found.status), jnp.int32(Status.DEGENERATE), found.status),
            steps=found.steps,
            centroid=centroid,
            mse=means[3] * length * length,
            mswd=jnp.where(count > 2, divide(weight * squares, count - 2), jnp.nan),
            _tilt=divide((unit / stretch) ** 2, lever),
            _summary=jnp.array([weight * information / length / length, count - 2, unit, cost]),
            **placement(centroid, direction),
        )

    moments, chart, found = solved
    objective = Objective((points, sigma, rho), weights, None, moments.weight, found.status, _error)
    objective = objective.varied(found.status)
    means = objective.mean(_levers, (found.params, chart))
    return per_fit(one, objective.rank, moments.rows, chart, found, objective.weight, *means)


_ERRORS = Argument("sigma", 2, False), Argument("correlation", 1, False)
_kernel = staged(_solve, _vary, _fit_york, POINTS, WEIGHTS, *_ERRORS, steps=0)


def fit_york(
    points: ArrayLike, weights: ArrayLike | None = None, *, sigma: ArrayLike, correlation: ArrayLike = 0.0
) -> YorkFit:
    """Fit the most likely line through points that have Gaussian errors in both coordinates.

    A constant `sigma` gives Deming regression. A zero in x gives the regression of y on x, and likewise in y.
    A point with no error at all would have infinite weight, and is `INVALID`.

    Args:
        points: `(..., n, 2)`.
        weights: `(..., n)` further factors of the squared errors, or a boolean mask.
        sigma: the standard deviations of x and y: `(..., n, 2)`, or any shape that broadcasts to it.
        correlation: of those errors, from -1 to 1: `(..., n)`, or any shape that broadcasts to it.

    >>> fit = jaxfit.fit_york([[0, 0], [1, 1], [2, 1], [3, 3]], sigma=[0, 0.5])
    >>> print(f"{fit.slope:.3f} {fit.mswd:.3f}")
    0.900 1.400
    """
    points = as_points(points, 2)
    sigma = _as_errors("sigma", sigma, points.shape[-2:])
    return _kernel(
        points,
        as_weights(weights, points.shape[-2]),
        sigma,
        _as_errors("correlation", correlation, points.shape[-2:-1]),
        steps=1000,
    )


def _as_errors(name: str, value: Any, core: tuple[int, ...]) -> Array:
    x = as_array(name, value)
    x = x[(None,) * (len(core) - x.ndim)]
    if any(n not in (1, full) for n, full in zip(x.shape[-len(core) :], core)):
        raise ValueError(
            f"{name} has shape {np.shape(value)}, but must broadcast to (..., {', '.join(map(str, core))})"
        )
    return x
