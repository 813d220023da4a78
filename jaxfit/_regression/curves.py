"""What all fitted functions of `x` share."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxfit._fit import Regression
from jaxfit._interface.inputs import as_abscissas, as_array, as_column
from jaxfit._kernel import Argument

X, Y = Argument("x", 1), Argument("y", 1)


class CurveOfX(Regression):
    """A function of one variable, fitted to values of it."""

    def residuals(self, x: ArrayLike, y: ArrayLike) -> Array:
        """`y - predict(x)`."""
        return self._on_rows(x, y, absolute=False)

    def distances(self, x: ArrayLike, y: ArrayLike) -> Array:
        """The size of each residual."""
        return self._on_rows(x, y, absolute=True)

    def stderr_at(self, x: ArrayLike, *, absolute_sigma: bool = False) -> Array:
        """The standard error of `predict(x)`."""
        return self._at(Regression._stderr_at, x, absolute_sigma=absolute_sigma)

    def _on_rows(self, x: ArrayLike, y: ArrayLike, absolute: bool) -> Array:
        x = as_abscissas(x)
        return self._evaluate(
            Regression._error, (X, x), (Y, as_column("y", y, x.shape[-1])), absolute=absolute
        )

    def _at(self, method: Callable[..., Array], x: ArrayLike, **options: Any) -> Array:
        x = as_array("x", x)
        out = self._evaluate(method, (X, x if x.ndim else x[None]), **options)
        return out if x.ndim else out[..., 0]
