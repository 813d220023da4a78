"""Turn what users pass into arrays, without rounding, and say what is wrong with the rest."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def as_array(name: str, value: Any) -> Array:
    """A real array. Host data stays in NumPy, where float64 survives with x64 off."""
    if not isinstance(value, jax.Array):
        if isinstance(value, list | tuple) and _holds_jax_arrays(value):
            value = jnp.asarray(value)
        elif np.ma.isMaskedArray(value):
            raise TypeError(f"{name} is a masked array: pass its data, and the rows to keep as weights")
        else:
            is_mixed = hasattr(value, "dtypes") and np.asarray(value).dtype == object  # A pandas table.
            value = np.asarray(value.astype(float) if is_mixed else value)
            if value.dtype.kind in "iuf" and value.dtype.itemsize >= 8:
                value = value.astype(np.float64, copy=False)
    if value.dtype.kind not in "biuf" and not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} has dtype {value.dtype}, but must hold real numbers")
    return value


def _holds_jax_arrays(nested: list | tuple) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(nested))


def as_points(value: Any, dim: int | None = None, name: str = "points") -> Array:
    """Points `(..., n, d)`, with `d` equal to `dim` if that is given."""
    points = as_array(name, value)
    shape = points.shape
    if len(shape) < 2 or shape[-1] == 0 or dim not in (None, shape[-1]):
        if len(shape) < 2:
            fix = "stack the coordinates on the last axis, or write one point as point[None]"
        elif shape[-2] == dim:
            fix = f"if each row is a coordinate, pass {name}.mT"
        else:
            fix = "give each point one row"
        raise ValueError(f"{name} has shape {shape}, but must be (..., n, {dim or 'd'}): {fix}")
    return points


def as_column(name: str, value: Any, rows: int) -> Array:
    """One value for each row, `(..., rows)`."""
    column = as_array(name, value)
    shape = column.shape
    if shape[-1:] != (rows,):
        if shape[-2:] == (rows, 1):
            fix = f"it is a column, so pass {name}[..., 0]"
        elif shape[-2:-1] == (rows,):
            fix = f"several of them are a batch on the leading axes, so pass {name}.mT"
        else:
            fix = "give one value for each row, and check that the data is not transposed"
        raise ValueError(f"{name} has shape {shape}, but must be (..., {rows}): {fix}")
    return column


class Deferred(NamedTuple):
    """Weights that ask a fit to check its arguments and hand them back, without running."""

    weights: Any


def as_weights(value: Any, rows: int) -> Any:
    """Optional weights `(..., rows)`."""
    if isinstance(value, Deferred):
        return Deferred(as_weights(value.weights, rows))
    return None if value is None else as_column("weights", value, rows)


def as_count(name: str, value: Any, least: int, most: int | None = None) -> int:
    """A whole-number option that sets a shape, and so must be known at trace time."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}, but must be a Python integer (static under jit)") from None
    if count < least or (most is not None and count > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {count}, but must be {allowed}")
    return count


def resolution(data: Array) -> float:
    """The relative spacing of the numbers that `data` can hold. Half precision counts as float32."""
    rounded = jnp.issubdtype(data.dtype, jnp.floating) and data.dtype != np.float64
    return float(np.finfo(np.float32 if rounded else np.float64).eps)


def as_abscissas(value: Any, name: str = "x") -> Array:
    """Values `(..., m)` of one variable."""
    x = as_array(name, value)
    if x.ndim == 0:
        raise ValueError(f"{name} is a scalar, but must be (..., m), with one value for each row")
    return x


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """One of some named options."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")
    return value


def as_size(name: str, value: Any) -> Array:
    """A numeric option that is not negative. A bad value in a batch of them is left for the fit to flag."""
    size = as_array(name, value)
    if isinstance(size, np.ndarray) and size.ndim == 0 and not 0 <= size < np.inf:
        raise ValueError(f"{name} is {size}, but must be finite and zero or more")
    return size


def as_length(name: str, value: Any) -> Array:
    """A numeric option that is positive. A bad value in a batch of them is left for the fit to flag."""
    length = as_array(name, value)
    if length.ndim == 0 and not isinstance(length, jax.core.Tracer) and not 0 < length < np.inf:
        raise ValueError(f"{name} is {length}, but must be positive and finite")
    return length
