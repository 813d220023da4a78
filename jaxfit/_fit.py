"""The methods that all fits share, written around the mathematics that each fit supplies."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._interface.status import Status, has_values
from jaxfit._kernel import Argument, Kernel
from jaxfit._numerics.derivatives import divide, gate, is_finite, sqrt
from jaxfit._numerics.eigen import diagonal
from jaxfit._numerics.loops import per_fit, per_row
from jaxfit._result import Result


class Fit(Result):
    """The result of a fit. Its methods work from the unrounded solution, and broadcast against their data."""

    # Private methods are written for one fit and one row of data, and see clean float64 values.

    mse: Array
    """The weighted mean of the squared errors."""

    _leverage: ClassVar[Callable[..., Array]]
    """The variance of the fit itself at a row, scaled as the unit covariance is."""

    @property
    def min_points(self) -> int:
        """The fewest rows that can determine such a fit."""
        raise NotImplementedError

    def covariance(self, *, absolute_sigma: bool | None = None) -> Array:
        """The covariance `(..., p, p)` of the parameters, in the order that the class gives.

        By default only the ratios of the weights matter, and the residuals give the size of the noise
        (NaN if no degree of freedom is left). With `absolute_sigma`, a weight is `1 / sigma**2`.
        That is the default for York and Poisson fits, which are told their noise.
        """
        return self._evaluate(Fit._covariance, absolute_sigma=self._trusts(absolute_sigma))

    def stderr(self, *, absolute_sigma: bool | None = None) -> Array:
        """The standard errors `(..., p)`: the square roots of the diagonal of `covariance()`."""
        return self._evaluate(Fit._stderr, absolute_sigma=self._trusts(absolute_sigma))

    def _trusts(self, absolute_sigma: bool | None) -> bool:
        return self._knows_noise() if absolute_sigma is None else absolute_sigma

    def _knows_noise(self) -> bool:
        return False

    def _deviations(self, *args: Any) -> Any:
        """From a batch and its kernel's arguments, the noise `(..., n)` of each distance at unit weight."""
        return 1.0

    def _unit_covariance(self) -> Array:
        """The covariance of the parameters if the weights summed to one and were `1 / sigma**2`."""
        raise NotImplementedError

    def _noise(self) -> tuple[Array, Array, Array]:
        """The total weight, the unrounded `mse`, and the degrees of freedom."""
        raise NotImplementedError

    def _with_noise(self, absolute_sigma: bool, fn: Callable[[Array], Array]) -> Array:
        """`fn` of the factor that scales the unit covariance, or NaN if the residuals cannot give it."""
        weight, mse, dof = self._noise()
        return fn(divide(1, weight)) if absolute_sigma else jnp.where(dof > 0, fn(divide(mse, dof)), jnp.nan)

    def _covariance(self, absolute_sigma: bool) -> Array:
        return self._with_noise(absolute_sigma, lambda noise: noise * self._unit_covariance())

    def _stderr(self, absolute_sigma: bool) -> Array:
        return self._with_noise(absolute_sigma, lambda noise: sqrt(noise * diagonal(self._unit_covariance())))

    def _stderr_at(self, *row: Array, absolute_sigma: bool, **options: Any) -> Array:
        return self._with_noise(absolute_sigma, lambda noise: sqrt(noise * self._leverage(*row, **options)))

    def _evaluate(self, method: Callable[..., Array], *rows: tuple[Argument, Any], **options: Any) -> Array:
        """Run `method(self, *row, **options)` for each fit, and for each row if there is data."""
        compiled = _method_kernel(method, tuple(about for about, _ in rows))
        return compiled(self, *(x for _, x in rows), **options)


def unwrapped(start: Any) -> Any:
    """A `start`, or the fit inside it if it is a result of `robust` or `ransac`."""
    return getattr(start, "fit", start)


class Determined(Fit):
    """A fit whose covariance is infinite if it is `DEGENERATE`."""

    _summary: Array
    """The total weight, the degrees of freedom, a unit, and the mean cost in units of its square."""

    def _unit(self) -> Array:
        return self._summary[2]

    def _noise(self) -> tuple[Array, Array, Array]:
        weight, dof, unit, cost = self._summary
        return weight, cost * unit * unit, dof

    def _with_noise(self, absolute_sigma: bool, fn: Callable[[Array], Array]) -> Array:
        return jnp.where(
            self.status == Status.DEGENERATE.value, jnp.inf, super()._with_noise(absolute_sigma, fn)
        )


class Regression(Fit):
    """A fit that predicts a target."""

    _predict: ClassVar[Callable[..., Array]]

    def _error(self, x: Array, target: Array, absolute: bool) -> Array:
        error = target - self._predict(x)
        return jnp.abs(error) if absolute else error


@functools.cache
def _method_kernel(method: Callable[..., Array], arguments: tuple[Argument, ...]) -> Kernel:
    by_row = any(about.rows for about in arguments)  # Otherwise the method takes a whole set, NaNs and all.

    def finish(fit: Fit, *rows: Array, **options: Any) -> Array:
        def one(fixed: tuple[Fit, Array], *row: Array) -> Array:
            alive, finite = has_values(fixed[0].status), is_finite(row if by_row else ())
            fit, clean = gate(alive & finite, (fixed[0], [x.astype(float) for x in row]))
            return jnp.where(
                alive & finite, method(fit, *clean, **options), jnp.where(alive, jnp.nan, fixed[1])
            )

        # A failed fit's mse is NaN, or the value that it was filled with.
        fixed = fit._opened(), lax.stop_gradient(fit.mse).astype(float)
        return (per_row if by_row else per_fit)(one, fit.status.ndim, fixed, *rows)

    finish.__name__ = method.__name__
    return Kernel(finish, (Argument("the fit", 0), *arguments), keeps_rows=by_row)
