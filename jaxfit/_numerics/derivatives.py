"""Give a value that was found fast the derivatives of a formula that is never run."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._numerics.double import power_of_two

T = TypeVar("T")


@jax.custom_jvp
def known(value: Any, formula: Any) -> Array:
    """`value`, with all the derivatives of `formula`, which equals it in exact arithmetic.

    The compiler drops the formula's own value, so only its derivatives cost anything.
    """
    # Choosing, not just returning, gives the value the shape that the formula has under `vmap`.
    return jnp.where(False, formula, jnp.asarray(value, formula.dtype))


@known.defjvp
def _known_jvp(primals: tuple[Any, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    return known(*primals), tangents[1]


def implicit(condition: Callable[[T], T], root: T, solve: Callable[[T], T]) -> T:
    """`root`, with all the derivatives of the solution of `condition(x) = 0`.

    The condition is a gradient, so its Jacobian is symmetric; `solve` applies the inverse at the root.
    """

    def tangent_solve(jacobian: Callable[[T], T], y: T) -> T:
        return lax.custom_linear_solve(jacobian, y, lambda _, y: solve(y), symmetric=True)

    return lax.custom_root(condition, root, lambda _, x: x, tangent_solve)


def divide(a: Any, b: Any, by_zero: Any = 0.0) -> Array:
    """`a / b`, or the constant `by_zero` where `b` is zero, with finite derivatives."""
    return jnp.where(b == 0, lax.stop_gradient(by_zero), a / jnp.where(b == 0, 1, b))


def sqrt(x: Array) -> Array:
    """The square root of the positive part of `x`, with zero derivative at zero."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def inverse_sqrt(x: Array) -> Array:
    """`1 / sqrt(x)` for positive `x`, in a form that XLA does not turn into a scalar CPU instruction."""
    return jnp.sqrt(x) / x


def norm(vector: Array) -> Array:
    """The length of a vector, whose squares may be out of range."""
    size = lax.stop_gradient(power_of_two(jnp.abs(vector).max()))
    return size * sqrt(((vector * (1 / size)) ** 2).sum())


def is_finite(tree: Any) -> Array:
    """Whether every number of a pytree is finite."""
    return jnp.array([True, *(jnp.isfinite(x).all() for x in jax.tree.leaves(tree))]).all()


def gate(keep: Array, tree: T) -> T:
    """The same values, through which no derivative passes, not even a NaN, unless `keep`."""
    return jax.tree.map(lambda x: jnp.where(keep, x, lax.stop_gradient(x)), tree)
