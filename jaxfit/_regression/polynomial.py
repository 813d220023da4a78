"""Polynomials, solved as Chebyshev series over the range of the data."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._interface.inputs import as_abscissas, as_choice, as_column, as_count, as_weights
from jaxfit._kernel import WEIGHTS
from jaxfit._numerics.devices import across_devices
from jaxfit._numerics.double import Double, hstack
from jaxfit._numerics.loops import per_fit
from jaxfit._regression.curves import CurveOfX, X, Y
from jaxfit._regression.linear import LinearFit, linear_kernel
from jaxfit._regression.problem import Design, Problem
from jaxfit._regression.solve import Solved
from jaxfit._regression.system import METHODS

_HIGHEST_DEGREE = 500


@dataclasses.dataclass(frozen=True)
class _Chebyshev(Design):
    """The columns `T_k(t)`, where `t = (x - centre) * stretch` and `shared = (centre, stretch)`."""

    degree: int = 0
    can_round_to_collinear = False

    def columns(self, shared: Array, x: Any) -> Any:
        found = hstack(1.0, (x - shared[0]) * shared[1])
        while len(found) <= self.degree:  # T_(m + k) = 2 T_m T_k - T_(m - k) doubles the degree at a step.
            found = hstack(found, (found[1:] + found[1:]) * found[-1] - found[-2::-1])
        return found[: self.degree + 1]

    def coefficients(self, shared: Array, theta: Any) -> Any:
        def step(carry: tuple[Any, Any], c: Any, double: bool = True) -> tuple[tuple[Any, Any], None]:
            # Clenshaw's recurrence, b_k = c_k + 2 t b_(k + 1) - b_(k + 2), on polynomials in x.
            last, before = carry
            times_t = (hstack(0.0, last[:-1]) - last * shared[0]) * shared[1]
            new = hstack(c, jnp.zeros(self.degree)) + (times_t + times_t if double else times_t) - before
            return (new, last), None

        carry = (jax.tree.map(jnp.zeros_like, theta),) * 2
        if isinstance(theta, Double) or self.degree > 8:
            carry = lax.scan(step, carry, theta[1:], reverse=True)[0]
        else:  # Few enough steps to join the loop over the batch.
            for k in range(self.degree, 0, -1):
                carry = step(carry, theta[k])[0]
        return step(carry, theta[0], double=False)[0][0]


class PolynomialFit(LinearFit, CurveOfX):
    """The polynomial `sum(coef[k] * x**k)`. Its singular values are those of the Chebyshev design."""

    _series: Array
    _domain: Array

    _exact = ("mse", "_series", "_domain", "_root")

    def predict(self, x: ArrayLike, derivative: int = 0) -> Array:
        """The polynomial, or one of its derivatives, at a scalar or at `(..., k)`. It does not use `coef`."""
        return self._at(PolynomialFit._predict, x, derivative=as_count("derivative", derivative, 0))

    def _predict(self, x: Array, derivative: int = 0) -> Array:
        derived = np.polynomial.chebyshev.chebder(np.eye(len(self._series)), derivative)
        series = derived @ self._series * self._domain[1] ** derivative if derivative else self._series
        return _Chebyshev(degree=len(series) - 1).columns(self._domain, x) @ series

    def _columns(self, x: Array) -> Array:
        return _Chebyshev(degree=len(self._series) - 1).columns(self._domain, x)

    def _reported(self, theta: Array) -> Array:
        return _Chebyshev(degree=len(theta) - 1).coefficients(self._domain, theta)


def fit_polynomial(
    x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None, *, degree: int, method: str = "auto"
) -> PolynomialFit:
    """Fit a polynomial by least squares, in a basis that suits the range of `x`, be it years or Unix times.

    Args:
        x: `(..., m)`. Abscissas that several targets share are factored once.
        y: `(..., m)`.
        weights: `(..., m)` factors of the squared residuals, or a boolean mask.
        degree: the highest power, up to 500.
        method: as for `lstsq`.

    >>> fit = jaxfit.fit_polynomial([2020, 2021, 2022, 2023], [1, 2, 5, 10], degree=2)
    >>> print(fit.predict(2024).round(6), fit.predict(2024, derivative=1).round(6))
    17.0 8.0
    """
    x = as_abscissas(x)
    data = x, as_column("y", y, x.shape[-1]), as_weights(weights, x.shape[-1])
    return _fit_polynomial(
        *data,
        degree=as_count("degree", degree, 0, _HIGHEST_DEGREE),
        method=as_choice("method", method, METHODS),
    )


def _pose(x: Array, y: Array, weights: Array | None, degree: int) -> Problem:
    fixed = lax.stop_gradient(x).astype(float)  # The fit does not depend on the basis.
    use = jnp.isfinite(fixed) if weights is None else jnp.isfinite(fixed) & (weights > 0)
    ends = [jnp.where(use, end, jnp.inf) for end in (fixed, -fixed)]
    low, high = lax.reduce(
        ends,
        [np.float64(np.inf)] * 2,
        lambda a, b: list(map(lax.min, a, b)),
        (x.ndim - 1,),
    )

    low, high = across_devices(lax.pmin, (low, high))

    def domain(low: Array, high: Array) -> Array:
        centre = jnp.where(low <= high, low / 2 + high / 2, 0)
        return jnp.array(
            [
                centre,
                1 / jnp.where(low < high, high / 2 - low / 2, jnp.where(centre == 0, 1, jnp.abs(centre))),
            ]
        )

    return Problem(
        x, y, weights, per_fit(domain, x.ndim - 1, low, -high), None, None, _Chebyshev(degree=degree)
    )


@linear_kernel(_pose, X, Y, WEIGHTS)
def _fit_polynomial(problem: Problem, solved: Solved, fields: dict[str, Any]) -> PolynomialFit:
    series = solved.answer.theta * (solved.answer.scale[..., None] / solved.factor.scale)
    return PolynomialFit(coef=solved.coefficients, _series=series, _domain=problem.shared, **fields)
