"""The result of a nonlinear fit."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._fit import Fit
from jaxfit._interface.inputs import as_abscissas, as_array, as_column
from jaxfit._iterative.fit import Iterated
from jaxfit._kernel import Argument
from jaxfit._regression.model import Model
from jaxfit._result import static

Predictors = ArrayLike | tuple[ArrayLike, ...]


class CurveFit(Iterated):
    """A fitted model. `covariance()` is of `params`, with a dict's values sorted by key."""

    params: Any
    """An array `(..., p)` or a dict, as `start` was."""
    rss: Array
    """The weighted sum of squared residuals."""
    deviance: Array
    """What was minimised: `rss`, or for counts twice the log-likelihood ratio to a perfect fit."""
    _captured: list[Array]
    _model: Model = static()
    _counts: bool = static()

    _exact = ("params", "_captured")

    def predict(self, x: Predictors) -> Array:
        """The model at scalars or at `(..., k)`."""
        return self._at(CurveFit._value, x, mode="predict")

    def stderr_at(self, x: Predictors, *, absolute_sigma: bool | None = None) -> Array:
        """The standard error of `predict(x)`."""
        return self._at(Fit._stderr_at, x, absolute_sigma=self._trusts(absolute_sigma))

    def residuals(self, x: Predictors, y: ArrayLike) -> Array:
        """`y - predict(x)`."""
        return self._on_rows(CurveFit._value, *jax.tree.leaves(as_rows(x, y)), mode="residuals")

    def distances(self, x: Predictors, y: ArrayLike) -> Array:
        """The size of each residual."""
        return self._on_rows(CurveFit._value, *jax.tree.leaves(as_rows(x, y)), mode="distances")

    def _at(self, method: Callable[..., Array], x: Predictors, **options: Any) -> Array:
        columns = [as_array("x", v) for v in _as_tuple(x)]
        out = self._on_rows(method, *(v if v.ndim else v[None] for v in columns), **options)
        return out if any(v.ndim for v in columns) else out[..., 0]

    def _on_rows(self, method: Callable[..., Array], *columns: Array, **options: Any) -> Array:
        if (given := len(columns) - (options.get("mode", "predict") != "predict")) != self._model.predictors:
            raise ValueError(f"x holds {given} predictors, but the model takes {self._model.predictors}")
        model = self._model.for_length(max(x.shape[-1] for x in columns))
        about = Argument("the data", 1, rows=model.by_row)
        return self._evaluate(method, *((about, x) for x in columns), model=model, **options)

    def _value(self, *columns: Array, model: Model, mode: str) -> Array:
        x = tuple(jnp.broadcast_arrays(*columns[: model.predictors]))
        finite = jnp.isfinite(jnp.array(x)).all(0)
        value = model(self._captured, as_vector(self.params), x if model.by_row else patched(x, finite))
        value = jnp.where(finite, value, jnp.nan)
        if mode == "predict":
            return value
        return columns[-1] - value if mode == "residuals" else jnp.abs(columns[-1] - value)

    def _leverage(self, *x: Array, model: Model) -> Array:
        slopes = jax.jacfwd(model, 1)(self._captured, as_vector(self.params), jnp.broadcast_arrays(*x))
        return ((jnp.where(slopes == slopes, slopes, 0) @ self._root) ** 2).sum(-1)

    def _deviations(self, *args: Any) -> Any:
        return jnp.sqrt(jnp.maximum(self._closed(float).predict(args[0]), 1)) if self._counts else 1.0

    def _knows_noise(self) -> bool:
        return self._counts


def _as_tuple(x: Predictors) -> tuple:
    return x if isinstance(x, tuple) else (x,)


def as_rows(x: Predictors, y: ArrayLike) -> tuple[tuple[Array, ...], Array]:
    if isinstance(x, tuple) and not (x and all(np.ndim(v) for v in x)):
        raise ValueError(
            "x is a tuple, so it must hold one array (..., m) for each predictor: pass numbers as a list"
        )
    *batch, length = as_abscissas(_as_tuple(x)[0]).shape
    if np.shape(y)[-1:] == tuple(batch[-1:]) != (length,) and batch:
        raise ValueError(
            f"x has shape {(*batch, length)}, but must be (..., {batch[-1]}): "
            "for several predictors, pass a tuple"
        )
    return tuple(as_column("x", v, length) for v in _as_tuple(x)), as_column("y", y, length)


def as_vector(params: Any) -> Array:
    if not isinstance(params, dict):
        return params.astype(float)
    return jnp.stack(jnp.broadcast_arrays(*(x.astype(float) for x in jax.tree.leaves(params))), -1)


def patched(x: tuple[Array, ...], keep: Array) -> tuple[Array, ...]:
    """Predictors in which a row that is kept stands in for those that are not."""
    first = keep & (jnp.cumsum(keep) == 1)
    return tuple(jnp.where(keep, v, lax.stop_gradient(jnp.where(first, v, 0).sum())) for v in x)
