"""Exact steps on float64, and from them arithmetic of twice its precision."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

EPS = float(np.finfo(np.float64).eps)


def power_of_two(x: Array) -> Array:
    """The power of two at or below `abs(x)`, or one for zero. Its reciprocal is a normal number."""
    exponent = lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int64) & (0x7FF << 52), jnp.float64)
    return jnp.where(exponent == 0, 1, jnp.minimum(exponent, 2.0**1022))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Double:
    """An array held as the unevaluated sum `high + low`, good to about 1e-31.

    Every product in it is exact, so a compiler that fuses products with sums changes nothing.
    """

    high: Array
    low: Array

    @staticmethod
    def of(x: Any) -> "Double":
        return x if isinstance(x, Double) else Double(jnp.asarray(x, float), jnp.zeros(jnp.shape(x)))

    def __add__(self, other: Any) -> "Double":
        other = Double.of(other)
        high, error = _two_sum(self.high, other.high)
        return Double(*_two_sum(high, error + (self.low + other.low)))

    def __mul__(self, other: Any) -> "Double":
        other = Double.of(other)
        (a, da), (b, db) = _halves(self.high), _halves(other.high)  # Dekker's product.
        top, middle = a * b, a * db + da * b
        high = top + middle
        return Double(high, (top - high) + middle + da * db + (self.high * other.low + self.low * other.high))

    def __neg__(self) -> "Double":
        return Double(-self.high, -self.low)

    def __sub__(self, other: Any) -> "Double":
        return self + -other

    def __getitem__(self, index: Any) -> "Double":
        return Double(self.high[index], self.low[index])

    def __len__(self) -> int:
        return len(self.high)

    def sum(self) -> "Double":
        """The sum of a vector, by halves."""
        half = len(self) // 2
        return hstack(self[:half] + self[half : 2 * half], self[2 * half :]).sum() if half else self[0]


def hstack(*parts: Any) -> Any:
    """`jnp.hstack`, also of `Double`s."""
    if any(isinstance(x, Double) for x in parts):
        return jax.tree.map(lambda *xs: jnp.hstack(xs), *map(Double.of, parts))
    return jnp.hstack(parts)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(x: Array) -> tuple[Array, Array]:
    high = lax.reduce_precision(x, 11, 25)
    return high, x - high
