"""Another fit, taken apart so that it can be run again with other weights, or on a few of its rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._fit import Fit
from jaxfit._interface.inputs import Deferred
from jaxfit._kernel import Argument, Call, Kernel, opened
from jaxfit._numerics.loops import cores
from jaxfit._result import is_result


class Recipe(NamedTuple):
    """A fit's kernel, and its options."""

    kernel: Kernel
    options: tuple[tuple[str, Any], ...]

    def argument(self, name: str) -> Argument:
        """The argument of a wrapper's kernel that holds all of this one's."""
        return Argument(name, 0, parts=tuple(about._replace(rows=False) for about in self.kernel.arguments))

    def sketch(self) -> "Recipe":
        """The fit with the options that suit a hypothesis."""
        return Recipe(self.kernel, tuple((dict(self.options) | dict(self.kernel.sketch)).items()))


def take_apart(fit: Callable[..., Any], data: tuple, weights: Any, name: str = "fit") -> tuple[Recipe, tuple]:
    """The recipe and the checked arguments of `fit(*data, weights=weights)`, which is not run."""
    if any(map(is_result, data)):
        raise TypeError("outliers can be found only among rows, which Moments lack: pass the data itself")
    if not callable(fit):
        raise TypeError(f"{name} is {type(fit).__name__}, but must be a function such as jaxfit.fit_line")
    if "weights" in getattr(fit, "keywords", ()):
        raise TypeError(f"{name} has its weights bound: pass them beside it, as weights=")
    call = fit(*data, weights=Deferred(weights))
    if not isinstance(call, Call) or call.kernel.stages is None:
        raise TypeError(f"{name} must be one of jaxfit's fits, with any options bound by functools.partial")
    return Recipe(call.kernel, tuple(call.options.items())), call.args


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wrapped:
    """A batch of fits, inside a kernel."""

    args: tuple
    recipe: Recipe = dataclasses.field(metadata={"static": True})

    @property
    def data(self) -> list[Any]:
        return [x for x, about in zip(self.args, self.recipe.kernel.arguments) if about.is_data]

    @property
    def rank(self) -> int:
        about = self.recipe.kernel.arguments[0]
        return (first := jax.tree.leaves(self.args[0])[0]).ndim - about.rank_of(first)

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.args[0])[0].shape[self.rank]

    @property
    def dtype(self) -> Any:
        """In which weights and distances are precise enough."""
        return np.float64 if any(x.dtype == np.float64 for x in jax.tree.leaves(self.data)) else np.float32

    @property
    def weights(self) -> Array | None:
        return self.args[self.recipe.kernel.weights_at]

    def prior(self) -> Array:
        """The caller's weights, or ones."""
        if self.weights is None:
            return jnp.ones((1,) * self.rank + (self.length,))
        return self.weights.astype(float)

    def present(self) -> Array:
        return self.prior() > 0

    def deviations(self, fit: Fit) -> Any:
        """Of the rows' distances from an opened fit, as far as its own model of the noise knows them."""
        return fit._deviations(*opened(lambda *args: args, {})(*self.args))

    def weighted(self, factors: Array | None) -> "Wrapped":
        """With the caller's weights times these factors, or with no weights. A bad weight stays bad."""
        at, weights = self.recipe.kernel.weights_at, factors
        if factors is not None and self.weights is not None:
            prior = self.prior()
            wide = self.weights.dtype == np.float64
            weights = jnp.where((prior >= 0) & (prior < jnp.inf), prior * factors, prior).astype(
                float if wide else factors.dtype
            )
        return Wrapped((*self.args[:at], weights, *self.args[at + 1 :]), self.recipe)

    def run(self) -> Fit:
        """The fits. Not differentiable."""
        return opened(self.recipe.kernel.run, dict(self.recipe.options))(*self.args)

    def varied(self) -> Callable[["Wrapped"], Fit]:
        """Solve, and give the fits as a function of arguments that equal these, with its derivatives."""
        assert self.recipe.kernel.stages is not None
        solve, finish = (opened(stage, dict(self.recipe.options)) for stage in self.recipe.kernel.stages)
        return jax.tree_util.Partial(
            lambda solution, moving: finish(solution, *moving.args), solve(*jax.lax.stop_gradient(self.args))
        )

    def blank(self, batch: tuple[int, ...]) -> Fit:
        """Zeros in the shape of the fits."""
        one = jax.eval_shape(Wrapped.run, cores(self, self.rank))
        if not isinstance(one, Fit):
            raise TypeError("fit must be one of jaxfit's fits, whose result has distances()")
        return jax.tree.map(lambda x: jnp.zeros(batch + x.shape, x.dtype), one)

    def distances(self, fit: Any, dtype: Any = None) -> Array:
        """Of the rows from an opened fit, whose batch may have more axes than this one."""
        return fit._closed(dtype or self.dtype).distances(*self.data)

    def is_finite(self) -> Array:
        """For each row, whether its data is."""
        rows = [jnp.isfinite(x).all(range(self.rank + 1, x.ndim)) for x in jax.tree.leaves(self.data)]
        return functools.reduce(jnp.logical_and, rows)

    def on_rows(self, index: Array) -> "Wrapped":
        """The batch `(trials, ...)` of the fits to the rows `index`."""
        lifted, rank = jax.tree.map(lambda x: x[None], self), self.rank + 1
        arguments = self.recipe.kernel.arguments
        if not arguments[0].rows:  # The model needs all of its rows, so the others only lose their weight.
            return lifted.weighted((index[..., None] == jnp.arange(self.length)).any(-2).astype(np.float32))

        def pick(x: Array) -> Array:
            where = index.reshape(index.shape + (1,) * (x.ndim - index.ndim))
            return x if x.shape[rank] == 1 else jnp.take_along_axis(x, where, rank, mode="clip")

        args = lifted.weighted(None).args
        return Wrapped(
            tuple(jax.tree.map(pick, x) if about.has_rows(x) else x for x, about in zip(args, arguments)),
            self.recipe,
        )
