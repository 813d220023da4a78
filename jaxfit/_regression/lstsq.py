"""Linear least squares on a design matrix."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._interface.inputs import as_array, as_choice, as_column, as_size, as_weights
from jaxfit._kernel import WEIGHTS, Argument
from jaxfit._moments.moments import A, B, Moments
from jaxfit._numerics.loops import per_fit
from jaxfit._regression.linear import LinearFit, linear_kernel
from jaxfit._regression.problem import Design, Problem
from jaxfit._regression.solve import Solved
from jaxfit._regression.system import METHODS


class LstsqFit(LinearFit):
    """The model `b = a @ coef + intercept`."""

    intercept: Array
    """Zero, unless one was fitted."""
    _centre: Array
    """With an intercept, the mean row and then the prediction there. Otherwise empty."""

    _exact = ("mse", "coef", "_centre", "_root", "_ridge")

    def predict(self, a: ArrayLike) -> Array:
        """The predictions `(..., k)` for rows `(..., k, n)`."""
        return self._evaluate(LstsqFit._predict, (A, _as_design(a, self.coef.shape[-1])))

    def stderr_at(self, a: ArrayLike, *, absolute_sigma: bool = False) -> Array:
        """The standard error of `predict(a)`."""
        return self._evaluate(
            LstsqFit._stderr_at, (A, _as_design(a, self.coef.shape[-1])), absolute_sigma=absolute_sigma
        )

    def residuals(self, a: ArrayLike, b: ArrayLike) -> Array:
        """`b - predict(a)`."""
        return self._on_rows(a, b, absolute=False)

    def distances(self, a: ArrayLike, b: ArrayLike) -> Array:
        """The size of each residual."""
        return self._on_rows(a, b, absolute=True)

    def _on_rows(self, a: ArrayLike, b: ArrayLike, absolute: bool) -> Array:
        a = _as_design(a, self.coef.shape[-1])
        return self._evaluate(
            LinearFit._error, (A, a), (B, as_column("b", b, a.shape[-2])), absolute=absolute
        )

    def _predict(self, row: Array) -> Array:
        return (row - self._centre[:-1]) @ self.coef + self._centre[-1] if self._bordered else row @ self.coef

    def _columns(self, row: Array) -> Array:
        return jnp.append(row - self._centre[:-1], 1) if self._bordered else row

    def _reported(self, theta: Array) -> Array:
        return jnp.append(theta[:-1], theta[-1] - theta[:-1] @ self._centre[:-1]) if self._bordered else theta


def lstsq(
    a: ArrayLike | Moments,
    b: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    method: str = "auto",
    intercept: bool = False,
    ridge: ArrayLike = 0.0,
    rcond: ArrayLike | None = None,
) -> LstsqFit:
    """Minimise `sum(weights * (b - a @ coef - intercept)**2) + ridge * sum(coef**2)`.

    If the rank is deficient, the status is `DEGENERATE` and `coef` is the shortest of the minimisers.

    Args:
        a: `(..., m, n)`. A design that several targets share is factored once. Or `Moments` with `b`,
            which only the normal equations can solve.
        b: `(..., m)`. Several targets are a batch, on the leading axes.
        weights: `(..., m)` factors of the squared residuals, or a boolean mask.
        method: `"auto"` takes the fastest route that is accurate for each problem. `"qr"`, `"svd"`,
            `"normal"` and `"eigh"` run that method, and flag as `DEGENERATE` what it cannot solve.
        intercept: whether to fit a constant too, by centring the columns. The ridge leaves it alone.
        ridge: `(...)`, added to the diagonal of the normal matrix.
        rcond: `(...)`, the relative singular value below which the rank drops, once the columns have
            length one. By default, `4 eps` for float32 and `max(m, n) eps` for float64.

    >>> fit = jaxfit.lstsq([[-2], [-1], [0], [1], [2]], [-2, -1, 1, 2, 2], intercept=True)
    >>> print(fit.coef.round(3), fit.intercept.round(3), fit.stderr().round(3))
    [1.1] 0.4 [0.191 0.271]
    """
    method = as_choice("method", method, METHODS)
    if isinstance(a, Moments):
        if b is not None or weights is not None:
            raise TypeError("b and weights cannot go with Moments: pass them to moments() instead")
        if method in ("qr", "svd"):
            raise ValueError(f"method {method!r} needs the rows, which Moments lack: use 'normal' or 'eigh'")
        data: tuple = a._with_target(), None, None
        method = "normal" if method == "auto" else method
    elif b is None:
        raise TypeError("b is missing: pass the targets (..., m), or pass Moments as a")
    else:
        a = _as_design(a)
        data = a, as_column("b", b, a.shape[-2]), as_weights(weights, a.shape[-2])
    penalty = None if isinstance(ridge, int | float) and ridge == 0 else as_size("ridge", ridge)
    cutoff = None if rcond is None else as_size("rcond", rcond)
    return _lstsq(*data, penalty, cutoff, method=method, intercept=bool(intercept))


def _as_design(value: Any, columns: int | None = None) -> Array:
    a = as_array("a", value)
    if a.ndim < 2 or a.shape[-1] == 0 or columns not in (None, a.shape[-1]):
        fix = (
            "write one column as a[:, None], or one row as a[None]"
            if a.ndim < 2
            else "give each regressor a column"
        )
        raise ValueError(f"a has shape {a.shape}, but must be (..., m, {columns or 'n'}): {fix}")
    return a


def _pose(a: Any, b: Array | None, weights: Array | None, ridge: Any, rcond: Any, intercept: bool) -> Problem:
    a = a._summary() if isinstance(a, Moments) else a
    return Problem(
        a, b, weights, None, None if ridge is None else ridge.astype(float), rcond, Design(intercept)
    )


@linear_kernel(_pose, A, B, WEIGHTS, Argument("ridge", 0, False), Argument("rcond", 0, False))
def _lstsq(problem: Problem, solved: Solved, fields: dict[str, Any]) -> LstsqFit:
    found = solved.coefficients
    if not problem.design.intercept:
        return LstsqFit(coef=found, intercept=jnp.zeros(found.shape[:-1]), _centre=found[..., :0], **fields)
    factor, answer = solved.factor, solved.answer
    level = (answer.theta[..., -1] + answer.mean) * answer.scale
    centre = per_fit(jnp.append, problem.rank, factor.origin * factor.scale, level)
    return LstsqFit(coef=found[..., :-1], intercept=found[..., -1], _centre=centre, _bordered=True, **fields)
