"""Any model, by the Levenberg-Marquardt method."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._fit import unwrapped
from jaxfit._interface.inputs import as_array, as_choice, as_count, as_weights
from jaxfit._interface.status import Status, flag
from jaxfit._iterative.derivative import vary
from jaxfit._iterative.fit import iterated_fields
from jaxfit._iterative.marquardt import Minimum, Settings, minimise
from jaxfit._iterative.objective import Objective, gaussian, poisson
from jaxfit._kernel import CAPTURED, Argument, Kernel, staged
from jaxfit._moments.table import cleaned
from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.double import power_of_two
from jaxfit._numerics.loops import per_fit, sum_rows
from jaxfit._regression.curve_fit import CurveFit, Predictors, as_rows, as_vector, patched
from jaxfit._regression.model import Model, as_model

Params = ArrayLike | Mapping[str, ArrayLike]

_NOISES = {"gaussian": gaussian, "poisson": poisson}


def fit_curve(
    model: Callable[[Any, Any], ArrayLike],
    x: Predictors,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    start: Params | CurveFit,
    bounds: tuple[Params | None, Params | None] | None = None,
    noise: str = "gaussian",
    max_steps: int = 1000,
) -> CurveFit:
    """Fit `y = model(params, x)`: find the minimum of the weighted errors that lies downhill of `start`.

    Args:
        model: describes one fit with `jax.numpy`, and returns `(m,)`. It runs in float64, and may close over
            traced values. Where it returns NaN, the search backs off.
        x: `(..., m)`, or a tuple of such arrays.
        y: `(..., m)`.
        weights: `(..., m)` factors of the squared residuals, or a boolean mask.
        start: `(..., p)`, a dict of one scalar for each fit, or an earlier result.
        bounds: `(lower, upper)`, each `None`, a scalar or like `start`. A dict may leave parameters
            out. Equal bounds fix a parameter.
        noise: `"gaussian"` for least squares, or `"poisson"` for the maximum-likelihood fit to counts.
        max_steps: how many steps a fit may try before it is `NOT_CONVERGED`.

    >>> def decay(p, t):
    ...     return p["size"] * jnp.exp(-t / p["life"])
    >>> fit = jaxfit.fit_curve(decay, [0, 1, 2, 3], [8, 4, 2, 1], start={"size": 1, "life": 1})
    >>> print(f"{fit.params['size']:.3f} {fit.params['life']:.3f} {fit.ok}")
    8.000 1.443 True
    """
    columns, y = as_rows(x, y)
    earlier = unwrapped(start)
    first = _as_start(earlier.params if isinstance(earlier, CurveFit) else earlier)
    names = tuple(first) if isinstance(first, dict) else None
    traced, captured = as_model(model, names, len(names) if names else first.shape[-1], x, y.shape[-1])
    args = columns, y, as_weights(weights, y.shape[-1]), first, _as_bounds(bounds, first), captured
    options = {
        "noise": as_choice("noise", noise, _NOISES),
        "steps": as_count("max_steps", max_steps, 0, 2**30),
    }
    return _kernel(traced.by_row, names is None)(*args, model=traced, **options)


def _as_start(start: Params) -> Any:
    if isinstance(start, Mapping) and start:
        return {name: as_array(f"start[{name!r}]", start[name]) for name in sorted(start)}
    vector = as_array("start", [] if isinstance(start, Mapping) else start)
    if vector.shape[-1:] in ((), (0,)):
        raise ValueError(
            f"start has shape {vector.shape}, but must be (..., p) or a dict: write one parameter as [p]"
        )
    return vector


def _as_bounds(bounds: Any, start: Any) -> Any:
    def side(bound: Any, default: float) -> Any:
        bound = default if bound is None else bound
        if isinstance(start, dict):
            given = bound if isinstance(bound, Mapping) else dict.fromkeys(start, bound)
            if given.keys() - start.keys() or not (given is bound or np.ndim(bound) == 0):
                raise ValueError(f"a bound must be a scalar, or a dict with some of the keys {list(start)}")
            return {name: as_array("bounds", given.get(name, default)) for name in start}
        bound = as_array("bounds", bound)
        if bound.shape[-1:] not in ((), start.shape[-1:]):
            raise ValueError(
                f"a bound has shape {bound.shape}, but must be a scalar or (..., {start.shape[-1]})"
            )
        return bound if bound.ndim else bound[None]

    if bounds is not None and not (isinstance(bounds, tuple | list) and len(bounds) == 2):
        raise ValueError("bounds must be a pair (lower, upper)")
    return None if bounds is None else (side(bounds[0], -np.inf), side(bounds[1], np.inf))


class _Units(NamedTuple):
    """Powers of two in which targets and parameters are near one, for counts and for float64."""

    target: Array
    params: Array


def _pose(
    x: tuple,
    y: Array,
    weights: Any,
    start: Any,
    bounds: Any,
    captured: list,
    model: Model,
    noise: str,
    guard: bool = True,
    **_: Any,
) -> tuple:
    """The objective, the start and the bounds in its units, and the number of rows."""

    def counted(_: None, row: tuple, w: Array | None) -> tuple[Array, Array, Array]:
        y = row[0] if noise == "gaussian" else jnp.where(row[0] < 0, jnp.nan, row[0])
        values, w, count = cleaned(jnp.array([y, *row[1]], float), w)
        return w, count, w * jnp.abs(values[0])

    def predicted(params: Array, shared: tuple, row: tuple, *weights: Array | None) -> tuple[Array, Array]:
        (captured, units), (y, x) = shared, jax.tree.map(lambda v: v.astype(float), row)
        params, inverse = (params, 1) if units is None else (params * units.params, 1 / units.target)
        if weights and weights[0] is not None:
            # Rows without weight still reach the model, if they are finite.
            x = patched(x, (weights[0] > 0) | jnp.isfinite(jnp.array(x)).all(0))
        return model(captured, params, x, guard) * inverse, y * inverse

    rank, start, bounds = y.ndim - 1, as_vector(start), bounds and tuple(map(as_vector, bounds))
    weight, rows, size = sum_rows(counted, rank, None, (y, x), weights)
    valid = (rows >= 0) & jnp.isfinite(start).all(-1) & (bounds is None or (bounds[0] <= bounds[1]).all(-1))
    status = flag(flag(jnp.int32(0), rows == 0, Status.EMPTY), ~valid, Status.INVALID)
    units = None
    if noise == "poisson" or _is_wide(x, y):
        unit = power_of_two(lax.stop_gradient(divide(size, weight)))
        sizes = jnp.abs(lax.stop_gradient(start))
        sizes = jnp.where(
            sizes == 0, jnp.sqrt(unit)[..., None], jnp.maximum(sizes, jnp.minimum(unit, 2.0**-200)[..., None])
        )
        units = _Units(unit, power_of_two(sizes))
        start, bounds = jax.tree.map(lambda v: v / units.params, (start, bounds))
    objective = Objective(
        (y, x), weights, (captured, units), weight, status, predicted, _NOISES[noise], model.by_row
    )
    return objective, start, bounds, rows


def _is_wide(x: tuple, y: Array) -> bool:
    return any(v.dtype == np.float64 for v in (y, *x))


def _solve(*args: Any, steps: int, **options: Any) -> Minimum:
    objective, start, bounds, _ = _pose(*args, **options | {"guard": options["model"].has_singularities})
    is_wide = _is_wide(args[0], args[1])
    return minimise(objective, start, Settings(steps, is_wide, whitens=is_wide), bounds)


def _vary(found: Minimum, *args: Any, **options: Any) -> Minimum:
    objective, _, bounds, _ = _pose(*args, **options)
    return vary(found, objective, bounds)


def _fit_curve(found: Minimum, *args: Any, **options: Any) -> CurveFit:
    model, noise = options["model"], options["noise"]
    objective, _, _, rows = _pose(*args, **options)
    (captured, units), squares = objective.shared, found.cost
    if noise == "poisson":
        squares = dataclasses.replace(objective, noise=gaussian).varied(found.status)
        squares = squares.linearised(found.params, only="cost")

    def one(
        found: Minimum, squares: Array, weight: Array, rows: Array, units: _Units | None
    ) -> dict[str, Any]:
        unit, scales = units or (jnp.ones(()), jnp.ones(len(found.params)))
        # A deviance grows as the counts do, and not as their squares.
        root = unit if noise == "gaussian" else jnp.sqrt(unit)
        params, mse = found.params * scales, squares * unit * unit
        return iterated_fields(found, weight, rows, root, scales * np.eye(len(scales))) | {
            "params": params if model.names is None else dict(zip(model.names, params)),
            "mse": mse,
            "rss": mse * weight,
            "deviance": found.cost * root * root * weight,
        }

    fields = per_fit(one, objective.rank, found, squares, objective.varied(found.status).weight, rows, units)
    return CurveFit(
        _captured=[x.astype(float) for x in captured], _model=model, _counts=noise == "poisson", **fields
    )


@functools.cache
def _kernel(by_row: bool, is_vector: bool) -> Kernel:
    data = (Argument(name, 1, name != "weights", by_row) for name in ("x", "y", "weights"))
    params = (Argument(name, int(is_vector), is_data=False, rows=False) for name in ("start", "bounds"))
    return staged(_solve, _vary, _fit_curve, *data, *params, CAPTURED, steps=30)
