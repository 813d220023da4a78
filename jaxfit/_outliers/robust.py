"""M-estimation, by reweighting from a start that outliers have not moved."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._fit import Fit, unwrapped
from jaxfit._interface.inputs import as_choice, as_length
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._kernel import Argument, Kernel, staged
from jaxfit._outliers import reweighting
from jaxfit._outliers.losses import LOSSES, inflation, ratios
from jaxfit._outliers.result import Guarded
from jaxfit._outliers.wrapped import Recipe, Wrapped, take_apart


class RobustFit(Guarded):
    """A fit whose weights are a fixed point: they follow from its own distances.

    Its uncertainty allows for that, and the inner fit's does not.
    """

    inliers: Array
    """`(..., n)`: the rows that have weight and an error within three scales."""
    weights: Array
    """`(..., n)`: the caller's weights, times a factor from 0 to 1 that falls with the distance."""
    scale: Array
    """The noise of an inlier of weight one: unless it was given, the median error over 0.6745."""
    steps: Array
    """How many times the rows were fitted."""
    _inflation: Array

    def _widened(self, method: Callable[..., Array], power: int, absolute_sigma: bool | None) -> Array:
        trusts = self.fit._trusts(absolute_sigma)
        error, factor = method(absolute_sigma=trusts), self._inflation[..., int(trusts)] ** power
        return error * factor[(..., *[None] * min(power, error.ndim - factor.ndim))]


def robust(
    fit: Callable[..., Any],
    *data: Any,
    weights: ArrayLike | None = None,
    loss: str = "tukey",
    start: Any = None,
    scale: ArrayLike | None = None,
) -> RobustFit:
    """Minimise `sum(loss(sqrt(weights) * distances / scale))`, in which a far row counts for little.

    It starts from the least median error among fits to random samples of rows. With Tukey's loss, 40% of
    gross outliers then do not move it. The other losses give every row some pull. Derivatives are those of
    the fixed point, with the scale moving too.

    Args:
        fit: any of jaxfit's fits. Bind its options with `functools.partial`.
        *data: the arguments of `fit` before its weights.
        weights: `(..., n)` factors of the squared distances, or a boolean mask.
        loss: `"tukey"`, `"huber"`, `"cauchy"` or `"l1"`.
        start: an earlier result to start from instead.
        scale: `(...)`, the noise of an inlier of weight one. By default it is estimated at each step.

    >>> points = [[0, 1], [1, 3], [2, 5], [3, 7], [4, 9], [1, 9], [3, 0]]
    >>> found = jaxfit.robust(jaxfit.fit_line, points)
    >>> print(f"{found.fit.slope:.3f}", found.weights.round(1))
    2.000 [1. 1. 1. 1. 1. 0. 0.]
    """
    recipe, args = take_apart(fit, data, weights)
    start = unwrapped(start)
    if start is not None and not isinstance(start, Fit):
        raise TypeError(f"start is {type(start).__name__}, but must be the result of an earlier fit")
    scale = None if scale is None else as_length("scale", scale)
    return _kernel(recipe)(args, start, scale, loss=as_choice("loss", loss, LOSSES))


@functools.lru_cache(256)
def _kernel(recipe: Recipe) -> Kernel:
    def solve(args: tuple, start: Fit | None, scale: Array | None, loss: str) -> tuple:
        return reweighting.settle(Wrapped(args, recipe), start, scale, loss)

    def vary(solved: tuple, args: tuple, _: Any, scale: Array | None, loss: str) -> tuple:
        return reweighting.vary(solved[0], solved[1], Wrapped(args, recipe), scale, loss)

    def robust(solved: tuple, args: tuple, *_: Any, loss: str) -> RobustFit:
        state, wrapped = solved[0], Wrapped(args, recipe)
        status = flag(state.fit.status, ~state.is_settled, Status.NOT_CONVERGED)
        u = ratios(state.errors, state.scale)
        present = wrapped.present() & has_values(status)[..., None]
        return RobustFit(
            status=status,
            fit=state.fit,
            inliers=present & (u <= 3),
            weights=jnp.where(has_values(status)[..., None], wrapped.prior(), 0) * LOSSES[loss](u),
            scale=state.scale,
            steps=state.steps,
            _inflation=inflation(u, present, loss),
        )

    return staged(
        solve, vary, robust, recipe.argument("fit"), Argument("start", 0, False), Argument("scale", 0, False)
    )
