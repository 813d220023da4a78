"""A batch of nonlinear problems, and the sums that linearise them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._interface.status import has_values
from jaxfit._numerics.batches import vectorized
from jaxfit._numerics.derivatives import divide, gate, is_finite, known
from jaxfit._numerics.devices import across_devices
from jaxfit._numerics.eigen import symmetric
from jaxfit._numerics.loops import fuses, per_row, sum_rows
from jaxfit._numerics.rules import Function

Noise = Callable[[Array, Array], tuple[Array, Array, Any]]
"""The cost of a value against its target, half its slope, and half the curvature that is expected of it."""


def gaussian(value: Array, target: Array) -> tuple[Array, Array, Any]:
    """The squared error."""
    return (value - target) ** 2, value - target, 1.0


def poisson(mean: Array, count: Array) -> tuple[Array, Array, Any]:
    """The deviance, in a unit near the average count, or NaN for a negative mean."""
    mean = jnp.where(mean < 0, jnp.nan, mean) + 2.0**-44  # A tail that underflows is still possible.
    excess = divide(mean - count, count)
    log = jnp.where(excess > -0.5, jnp.log1p(jnp.maximum(excess, -0.5)), jnp.log(divide(mean, count, 1.0)))
    # At no count the cost is straight. A curvature without bound there would pin the mean to zero.
    return 2 * (mean - count - count * log), 1 - count / mean, 1 / (mean + jnp.where(count == 0, 2.0**-20, 0))


class Linearised(NamedTuple):
    """Near the parameters, the mean cost of a step `d` is `cost + 2 gradient . d + d . normal d`."""

    cost: Array
    gradient: Array
    normal: Array
    squares: Array
    """The diagonal that the normal matrix has in the parameters' own basis."""
    size: Array
    """The cost's measure of the targets themselves, to which its rounding is in proportion."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """For each fit, the weighted mean over its rows of `noise(*model(params, shared, row))`."""

    data: Any
    weights: Array | None
    shared: Any
    weight: Array
    """The total."""
    status: Array
    """Of the data."""
    model: Function = dataclasses.field(metadata={"static": True})
    """Gives a value and its target."""
    noise: Noise = dataclasses.field(default=gaussian, metadata={"static": True})
    by_row: bool = dataclasses.field(default=True, metadata={"static": True})
    """Otherwise the model takes all rows of a fit at once, and then their weights."""
    is_varied: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether sums are to be differentiated. Then no NaN flows back, and a finite row keeps a zero weight."""

    @property
    def rank(self) -> int:
        return self.status.ndim

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.data)[0].shape[self.rank]

    def varied(self, status: Array) -> Self:
        """This objective for differentiation, with a total weight that moves."""

        def counted(alive: Array, row: Any, w: Array) -> Array:
            return jnp.where(alive & is_finite(row), w.astype(float), 0)

        weight = lax.stop_gradient(self.weight)
        if self.weights is not None:
            weight = known(weight, sum_rows(counted, self.rank, has_values(status), self.data, self.weights))
        return dataclasses.replace(self, weight=weight, status=status, is_varied=True)

    def mean(self, fn: Function, shared: Any) -> Any:
        """The weighted mean of `fn(shared, row)`."""
        return self._weighted(
            sum_rows, fn, lambda w, out: jax.tree.map(lambda x: w * x, out), shared, self.data
        )

    def linearised(self, params: Array, basis: Array | None = None, only: str | None = None) -> Any:
        """The sums for steps along the columns of `basis`, or `only` one of them."""

        def by_row(params: Array, shared: Any, row: Any) -> tuple[Array, Array, Array]:
            (value, target), slopes = jax.value_and_grad(self.model, has_aux=True)(params, shared, row)
            # The chain rule gives 0 * inf where an exponential overflows and the value does not move.
            return value, target, jnp.where(slopes == slopes, slopes, 0)

        def at_once(params: Array, shared: Any, rows: Any, weights: Any, status: Array) -> tuple:
            params, shared, rows = gate(has_values(status), (params, shared, rows))
            value, tangent, target = jax.linearize(
                lambda params: self.model(params, shared, rows, weights), params, has_aux=True
            )
            return value, target, jax.vmap(tangent, out_axes=1)(jnp.eye(len(params)))

        def terms(fixed: tuple, row: Any) -> tuple:
            params, shared, basis = fixed
            value, target, slopes = by_row(params, shared, row) if self.by_row else row
            cost, score, information = self.noise(value, target)
            turned = slopes if basis is None else slopes @ basis
            return cost, jnp.asarray(information), score, target, slopes, turned

        def products(w: Array, terms: tuple) -> Any:
            cost, information, score, target, slopes, turned = terms
            v = w * information
            normal = symmetric((v * turned.T) @ turned)
            squares = (v * slopes.T * slopes.T).sum(1)
            sums = Linearised(w @ cost, (w * turned.T) @ score, normal, squares, v @ target**2)
            return sums if only is None else getattr(sums, only)

        def of_one_row(w: Array, terms: tuple) -> Any:
            return products(*jax.tree.map(lambda x: x[None], (w, terms)))

        fixed: tuple = params, self.shared, basis
        rows = self.data
        if not self.by_row:
            fixed = None, None, basis
            rows = vectorized(at_once, self.rank)(params, self.shared, rows, self.weights, self.status)
        if self._weighted(functools.partial(fuses, params.shape[-1]), terms, of_one_row, fixed, rows):
            return self._weighted(sum_rows, terms, of_one_row, fixed, rows)
        stored = self._weighted(per_row, terms, lambda *xs: xs, fixed, rows)
        return across_devices(lax.psum, vectorized(products, self.rank)(*stored))

    def _weighted(self, loop: Function, fn: Function, combine: Function, shared: Any, rows: Any) -> Any:
        """Loop `combine(weight, fn(shared, row))`. Weights sum to one, and rows without one give zeros."""

        def term(fixed: tuple, row: Any, w: Array | None) -> Any:
            shared, inverse, alive = fixed
            keep = jnp.asarray(w is None or w > 0)
            w = inverse if w is None else inverse * w
            args = (shared, jax.tree.map(lambda x: x.astype(float), row))
            if not self.is_varied:
                return combine(w, jax.tree.map(lambda x: jnp.where(keep, x, 0), fn(*args)))
            out = fn(*gate(alive & keep, args))
            keep = alive & is_finite(jax.tree.map(jnp.square, lax.stop_gradient(out)))
            return combine(*jax.tree.map(lambda x: jnp.where(keep, x, 0), (w, out)))

        fixed = shared, divide(1, self.weight), has_values(self.status)
        return loop(term, self.rank, fixed, rows, self.weights)
