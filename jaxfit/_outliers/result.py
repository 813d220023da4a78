"""What the results of both wrappers share."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxfit._result import Result


class Guarded(Result):
    """A fit that was kept from its outliers."""

    fit: Any
    """The result of the wrapped fit, on the rows that count."""

    def distances(self, *data: Any) -> Array:
        """The size `(..., n)` of each row's error."""
        return self.fit.distances(*data)

    def residuals(self, *data: Any) -> Array:
        """The signed errors, if the fit has them."""
        return self.fit.residuals(*data)

    def covariance(self, *, absolute_sigma: bool | None = None) -> Array:
        """The covariance of the fit's parameters."""
        return self._widened(self.fit.covariance, 2, absolute_sigma)

    def stderr(self, *, absolute_sigma: bool | None = None) -> Array:
        """The square roots of the diagonal of `covariance()`."""
        return self._widened(self.fit.stderr, 1, absolute_sigma)

    def stderr_at(self, x: Any, *, absolute_sigma: bool | None = None) -> Array:
        """The standard error of the fit at some rows, as the fit's own method gives it."""
        return self._widened(functools.partial(self.fit.stderr_at, x), 1, absolute_sigma)

    def _widened(self, method: Callable[..., Array], power: int, absolute_sigma: bool | None) -> Array:
        return method(absolute_sigma=self.fit._trusts(absolute_sigma))
