"""Pictures of fits. They need matplotlib: `pip install "jaxfit[plot]"`."""

from statistics import NormalDist
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import BoundaryNorm

from jaxfit._geometry.align import AlignFit
from jaxfit._geometry.cylinder import CylinderFit
from jaxfit._geometry.descent import LineDescent
from jaxfit._geometry.ellipse import EllipseFit
from jaxfit._geometry.line import line_mse
from jaxfit._geometry.shape import Shape
from jaxfit._geometry.sphere import SphereFit
from jaxfit._geometry.subspace import SubspaceFit
from jaxfit._regression.lstsq import LstsqFit

__all__ = ["descent", "fit"]

_SAMPLES = 200
_MOST_RESIDUALS = 2000  # More would only darken the picture.


def fit(
    result: Any,
    *data: Any,
    weights: ArrayLike | None = None,
    ax: Axes | None = None,
    confidence: float | None = 0.95,
    residuals: bool = True,
    color: Any = "C1",
    label: str = "fit",
) -> Axes:
    """Draw one fit over its data, in the plane or in space.

    Args:
        result: of any fit, or of `robust` or `ransac`, whose outliers are then marked. Index a batch first.
        *data: as for its `distances`.
        weights: `(n,)`. Rows without weight are left out.
        ax: where to draw; by default a new figure. Points in space need `projection="3d"`.
        confidence: of the pointwise Gaussian band about a fit in the plane, or `None` for no band.
        residuals: whether to join each point in the plane to the fit.
        color: of the fit.
        label: of the fit, for a legend.

    >>> points = np.random.default_rng(0).standard_normal((30, 2)) * [3, 1]
    >>> ax = jaxfit.plot.fit(jaxfit.fit_line(points), points)
    """
    _check_single(result)
    if confidence is not None and not 0 < confidence < 1:
        raise ValueError(f"confidence is {confidence}, but must be between 0 and 1, or None")
    if not data:
        raise TypeError("the data is missing: pass it after the result, as for its distances()")
    if np.ndim(data[-1]) != (2 if isinstance(getattr(result, "fit", result), Shape | AlignFit) else 1):
        raise ValueError(f"the data has shape {np.shape(data[-1])}, but must be that of one fit: index it")
    inner = getattr(result, "fit", result)
    points, nearest = _points_and_nearest(inner, data)
    shown = np.isfinite(points).all(-1) & (True if weights is None else np.asarray(weights) > 0)
    is_flat, inliers = points.shape[-1] == 2, shown & np.asarray(getattr(result, "inliers", True))
    ax = _axes(ax, is_flat)
    size = float(np.clip(1500 / max(shown.sum(), 1), 1, 16))
    ax.scatter(*points[inliers].T, s=size, color="C0", linewidths=0, label="data", zorder=3)
    if (shown & ~inliers).any():
        ax.scatter(
            *points[shown & ~inliers].T, s=size, color="0.55", marker="x", linewidths=0.7, label="outliers"
        )
    if not (inliers.any() and np.isfinite(inner.mse)):
        return ax
    if residuals and is_flat and inliers.sum() <= _MOST_RESIDUALS:
        ax.add_collection(
            LineCollection([*np.stack([points, nearest], 1)[inliers]], colors="0.6", linewidths=0.6)
        )
    style = {"color": color, "label": label}
    if isinstance(inner, AlignFit):
        ax.scatter(*nearest[inliers].T, s=size, marker="+", linewidths=0.7, **style)
    elif is_flat:
        curve, where, across = _curve(inner, points[inliers], data)
        ax.plot(*curve.T, **style)
        if confidence is not None:
            error = (
                NormalDist().inv_cdf((1 + confidence) / 2)
                * np.asarray(result.stderr_at(where))[:, None]
                * across
            )
            if np.isfinite(error).all():
                ax.fill(
                    *np.vstack([curve + error, (curve - error)[::-1]]).T, color=color, alpha=0.25, linewidth=0
                )
    else:
        _draw_in_space(ax, inner, points[inliers], data, style)
    if isinstance(inner, Shape | AlignFit):
        ax.set_aspect("equal", "datalim" if is_flat else "box")
    return ax


def descent(
    result: LineDescent,
    points: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    surface: bool = True,
    **style: Any,
) -> Axes:
    """Draw the path of one descent on the contours of the loss `D(r, theta)`.

    Args:
        result: of `descend_line`. Index a batch first.
        points: `(n, 2)`, or their `Moments`.
        weights: `(n,)`.
        ax: where to draw; by default a new figure.
        surface: whether to draw the contours. Leave them out to add a path to an earlier picture.
        **style: for the path, as for matplotlib's `plot`.
    """
    _check_single(result)
    if not isinstance(result, LineDescent):
        raise TypeError(f"result is {type(result).__name__}, but must come from descend_line")
    ax, (r, theta) = _axes(ax, is_flat=True), np.asarray(result.path, float).T
    if surface:
        angles = _span(np.append(theta, theta[-1] + np.array([-1, 1])))
        through = np.stack([np.cos(angles), np.sin(angles)], -1) @ np.asarray(result.centroid, float)
        offsets = _span(
            np.concatenate([r, through, r[-1] + np.array([-1, 1]) * np.sqrt(result.history.max())])
        )
        loss = np.asarray(line_mse(offsets[:, None], angles, points, weights))
        levels = np.unique(np.quantile(loss, np.linspace(0, 1, 16) ** 2))
        contours = ax.contourf(
            angles, offsets, loss, levels, cmap="Greys", norm=BoundaryNorm(levels, 200), zorder=0
        )
        ax.figure.colorbar(contours, ax=ax, label=r"$D(r, \theta)$", format="%.3g")
        ax.set(xlabel=r"$\theta$", ylabel="$r$")
    ax.plot(theta, r, **{"marker": ".", "markersize": 4, "linewidth": 1} | style)
    return ax


def _check_single(result: Any) -> None:
    if result.shape:
        raise ValueError(
            f"result is a batch of shape {result.shape}, but must be one fit: index it, as result[0]"
        )


def _axes(ax: Axes | None, is_flat: bool) -> Any:
    if ax is None:
        return plt.figure(layout="constrained").add_subplot(projection=None if is_flat else "3d")
    if (ax.name == "3d") == is_flat:
        raise ValueError('ax must have projection="3d" for a fit in space, and only then')
    return ax


def _points_and_nearest(fit: Any, data: tuple) -> tuple[np.ndarray, np.ndarray]:
    """The rows as points, and the points of the fit that they are measured against."""
    if isinstance(fit, Shape | AlignFit):
        points = np.asarray(data[-1], float)
        nearest = np.asarray(fit.apply(data[0]) if isinstance(fit, AlignFit) else fit.project(points), float)
    else:
        x = data[0] if isinstance(data[0], tuple) else data[:1]
        points, nearest = (np.column_stack([*x, y]).astype(float) for y in (data[1], fit.predict(data[0])))
    if points.ndim != 2 or points.shape[-1] not in (2, 3):
        raise ValueError(
            f"the data make points of shape {points.shape}, but only (n, 2) and (n, 3) can be drawn"
        )
    return points, nearest


def _span(values: np.ndarray, count: int = _SAMPLES, margin: float = 0.05) -> np.ndarray:
    return np.linspace(values.min() - margin * np.ptp(values), values.max() + margin * np.ptp(values), count)


def _circle(count: int = _SAMPLES) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, count)
    return np.stack([np.cos(angles), np.sin(angles)], -1)


def _as_predictors(fit: Any, columns: list[np.ndarray], data: tuple) -> Any:
    """Values of the predictors, in the form that the data has."""
    if isinstance(fit, LstsqFit):
        return np.stack(columns, -1)
    return tuple(columns) if isinstance(data[0], tuple) else columns[0]


def _curve(fit: Any, points: np.ndarray, data: tuple) -> tuple[np.ndarray, Any, np.ndarray]:
    """Points of a fit in the plane, the argument that stands for them, and the direction of their errors."""
    fit = jax.tree.map(np.asarray, fit)
    if not isinstance(fit, Shape):
        # A model that mixes its rows means something only at the rows that it was fitted to.
        is_tied = not getattr(getattr(fit, "_model", None), "by_row", True)
        x = np.ravel(data[0]) if is_tied else _span(points[:, 0], margin=0)
        where = _as_predictors(fit, [x], data)
        return np.column_stack([x, fit.predict(where)]), where, np.array([0, 1])
    curve: Any
    if isinstance(fit, SphereFit):
        curve = fit.center + fit.radius * _circle()
    elif isinstance(fit, EllipseFit):
        cos, sin = np.cos(fit.angle), np.sin(fit.angle)
        curve = fit.center + _circle() * fit.semi_axes @ np.array([[cos, sin], [-sin, cos]])
    else:
        curve = _patch(fit, points, 1, _SAMPLES)
    if np.ptp(curve, axis=0).max() > 10 * np.ptp(points, axis=0).max():  # Of a huge shape, draw only the arc.
        curve = np.asarray(fit.project(_patch(fit, points, 1, _SAMPLES)), float)
    x, y = np.gradient(curve, axis=0).T
    return curve, curve, np.stack([-y, x], -1) / np.maximum(np.hypot(x, y), np.finfo(float).tiny)[:, None]


def _patch(fit: Any, points: np.ndarray, dim: int, count: int) -> np.ndarray:
    """A flat grid of `dim` axes that covers the points' projections."""
    nearest = np.asarray(fit.project(points), float)
    mean = nearest.mean(0)
    axes = np.linalg.eigh((nearest - mean).T @ (nearest - mean))[1].T[::-1][:dim]
    return mean + np.stack(np.meshgrid(*(_span(x, count) for x in axes @ (nearest - mean).T)), -1) @ axes


def _draw_in_space(ax: Any, fit: Any, points: np.ndarray, data: tuple, style: dict[str, Any]) -> None:
    fit, ring = jax.tree.map(np.asarray, fit), _circle(41)
    if isinstance(fit, SubspaceFit) and len(fit.basis) == 1:
        ax.plot(*_patch(fit, points, 1, 2).T, **style)
        return
    grid: Any
    if isinstance(fit, SphereFit):
        cos, sin = ring[:21].T[..., None, None]
        grid = fit.center + fit.radius * np.dstack([sin * ring, cos * np.ones((41, 1))])
    elif isinstance(fit, CylinderFit):
        across = np.linalg.svd(fit.axis[None])[2][1:]
        grid = (
            fit.point
            + fit.radius * ring @ across
            + _span((points - fit.point) @ fit.axis, 2)[:, None, None] * fit.axis
        )
    elif isinstance(fit, Shape):
        grid = _patch(fit, points, 2, 2)
    else:
        x, y = np.meshgrid(*(_span(x, 30, margin=0) for x in points.T[:2]))
        grid = np.dstack(
            [x, y, np.reshape(fit.predict(_as_predictors(fit, [x.ravel(), y.ravel()], data)), x.shape)]
        )
    ax.plot_surface(*np.moveaxis(grid, -1, 0), alpha=0.35, linewidth=0, **style)
