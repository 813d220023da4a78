"""Linear combinations of any functions of `x`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._interface.inputs import as_abscissas, as_choice, as_column, as_weights
from jaxfit._kernel import CAPTURED, WEIGHTS
from jaxfit._numerics.closures import Traced, trace
from jaxfit._numerics.double import Double
from jaxfit._regression.curves import CurveOfX, X, Y
from jaxfit._regression.linear import LinearFit, linear_kernel
from jaxfit._regression.problem import Design, Problem
from jaxfit._regression.solve import Solved
from jaxfit._regression.system import METHODS
from jaxfit._result import static

_MOST_FUNCTIONS = 250

Basis = tuple[Callable[[Array], ArrayLike], ...]


@dataclasses.dataclass(frozen=True)
class _Functions(Design):
    functions: Any = None
    is_smooth = False

    def columns(self, shared: list[Array], x: Any) -> Array:
        return self.functions(shared, x.high if isinstance(x, Double) else x)


class BasisFit(LinearFit, CurveOfX):
    """The function `sum(coef[j] * basis[j](x))`."""

    _captured: list[Array]
    _functions: Traced = static()

    _exact = ("mse", "coef", "_root", "_captured")

    def predict(self, x: ArrayLike) -> Array:
        """The function at a scalar or at `(..., k)`."""
        return self._at(BasisFit._predict, x)

    def _columns(self, x: Array) -> Array:
        return self._functions(self._captured, x)

    def _predict(self, x: Array) -> Array:
        return self._columns(x) @ self.coef


def fit_basis(
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    basis: Sequence[Callable[[Array], ArrayLike]],
    method: str = "auto",
) -> BasisFit:
    """Fit a linear combination of functions by least squares.

    Args:
        x: `(..., m)`. Abscissas that several targets share are factored once.
        y: `(..., m)`.
        weights: `(..., m)` factors of the squared residuals, or a boolean mask.
        basis: up to 250 functions written with `jax.numpy`. Each gets one float64 value of `x`, returns one
            value, and may close over traced values. For a constant, include `jnp.ones_like`.
        method: as for `lstsq`.

    >>> fit = jaxfit.fit_basis([-1, 0, 0, 1], [2, 1, 0, 6], basis=[jnp.positive, jnp.square])
    >>> print(fit.coef.round(6), fit.rss.round(6))
    [2. 4.] 1.0
    """
    if not isinstance(basis, Sequence) or not basis or not all(map(callable, basis)):
        raise TypeError(f"basis is {basis!r}, but must be a sequence of one or more functions of x")
    if len(basis) > _MOST_FUNCTIONS:
        raise ValueError(
            f"basis has {len(basis)} functions, but at most {_MOST_FUNCTIONS} compile in good time: "
            "pass their values to lstsq"
        )
    x, (functions, captured) = as_abscissas(x), trace(_row, tuple(basis), ())
    data = x, as_column("y", y, x.shape[-1]), as_weights(weights, x.shape[-1]), captured
    return _fit_basis(*data, functions=functions, method=as_choice("method", method, METHODS))


def _row(basis: Basis, x: Array) -> Array:
    values = [jnp.asarray(function(x)) for function in basis]
    for i, value in enumerate(values):
        if value.shape or jnp.iscomplexobj(value):
            raise ValueError(
                f"basis[{i}] gives {value.dtype}{list(value.shape)} for one x, but must give one real number"
            )
    return jnp.array(values, float)


def _pose(x: Array, y: Array, weights: Array | None, captured: list[Array], functions: Traced) -> Problem:
    return Problem(x, y, weights, captured, None, None, _Functions(functions=functions))


@linear_kernel(_pose, X, Y, WEIGHTS, CAPTURED)
def _fit_basis(problem: Any, solved: Solved, fields: dict[str, Any]) -> BasisFit:
    captured = [x.astype(float) for x in problem.shared]
    return BasisFit(
        coef=solved.coefficients, _captured=captured, _functions=problem.design.functions, **fields
    )
