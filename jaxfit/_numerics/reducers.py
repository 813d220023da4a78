"""Run a program as the body of a reduction, the only loop with many outputs that XLA builds on a CPU.

Left alone, XLA gives each output and each square root a loop of its own, and is five times slower.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.program import Program, Scalar

_SHARED = 4096  # XLA gives a shorter loop to one thread.
_MOST_INSTRUCTIONS = 1900  # At 2000 it cuts a reducer in two, and aborts the process if the cut is in a sum.
_COMPOSITE = {"acos", "acosh", "asin", "asinh", "atanh", "cosh", "digamma", "erf", "erfc", "exp2", "lgamma"}
_COMPOSITE |= {"logistic", "sinh"}


def mapped(program: Program, arguments: Sequence[Array], full: tuple[int, ...]) -> list[Array]:
    """The results at each place of the shape `full`.

    The reduction is over two copies of the arguments. A tag says whether a tuple is the initial value,
    arguments or results, so the answer is the same in whichever order the compiler combines them.
    """
    initial, raw, done = np.arange(3, dtype=np.int8)

    def combine(a: list[Array], b: list[Array]) -> list[Array]:
        tag, *slots = map(functools.partial(lax.select, lax.eq(b[0], initial)), a, b)
        results = _on_slots(program, slots)
        return [
            *map(functools.partial(lax.select, lax.eq(tag, raw)), [done, *results], [tag, *slots]),
            *slots[len(results) :],
        ]

    folded = _folded(math.prod(full))
    arguments = [jnp.broadcast_to(x, full).reshape(folded) for x in arguments]
    out = _reduced(program, arguments, (*folded, 2), range(len(folded)), (initial, raw), combine)
    return [x.reshape(full) for x in out]


def _folded(count: int) -> tuple[int, ...]:
    """A shape for so many places. A loop that threads share unevenly is scalar, but one inside it is not."""
    if count % 16 == 0 or count < _SHARED:
        return (count,)
    rows = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    return rows, count // rows


def can_sum(program: Program) -> bool:
    """Whether the reducer of `summed` is short enough for XLA, by a bound on its instructions."""

    def size(step: Scalar) -> int:
        if step.primitive.name in _COMPOSITE:
            return 150
        constants, power = len(step.args) - len(step.sources), dict(step.params).get("y", 0)
        return (1 if step.dtype in (float, bool) else 4) + constants + 2 * power.bit_length()

    packing = 2 * program.width + 3 * len(program.arguments) + 5 * len(program.results)
    return packing + sum(map(size, program.steps)) < _MOST_INSTRUCTIONS


def summed(program: Program, arguments: Sequence[Array], full: tuple[int, ...]) -> list[Array]:
    """The sums of the results over the last axis of `full`, which is longer than one, or XLA skips the body.

    A tag says whether a tuple holds arguments or sums. XLA keeps the running sums on the left, and the test
    of that costs nothing. A compiler that did otherwise would give NaN.
    """

    def combine(a: list[Array], b: list[Array]) -> list[Any]:
        terms = map(functools.partial(lax.select, b[0]), _on_slots(program, b[1:]), b[1:])
        sums = [*map(_add_in_any_order, a[1:], terms)]
        sums[0] = lax.select(a[0], np.float64(np.nan), sums[0])
        return [np.False_, *sums, *[np.float64(0)] * (len(a) - 1 - len(sums))]

    return _reduced(program, arguments, full, range(len(full)), (np.False_, np.True_), combine)


def _reduced(
    program: Program, arguments: Sequence[Array], shape: tuple[int, ...], axes: range, tags: tuple, fn: Any
) -> list[Array]:
    """Reduce the last axis of tuples of a tag and float64 slots, in which every scalar of a fit is exact."""
    zeros = [np.float64(0)] * program.width
    slots = [tags[1], *(x.astype(float) for x in arguments), *zeros[len(arguments) :]]
    operands = [lax.broadcast_in_dim(x, shape, axes if jnp.ndim(x) else ()) for x in slots]
    # The barrier uses every output. StableHLO's search for unused ones takes time exponential in the body.
    out = lax.optimization_barrier(lax.reduce(operands, [tags[0], *zeros], fn, (len(shape) - 1,)))
    return _as_types(out[1:], program.results)


def _on_slots(program: Program, slots: Sequence[Array]) -> list[Array]:
    return [lax.convert_element_type(x, float) for x in program(_as_types(slots, program.arguments))]


def _as_types(slots: Sequence[Array], like: Sequence[Scalar]) -> list[Array]:
    return [lax.convert_element_type(x, scalar.dtype) for x, scalar in zip(slots, like)]


def _add_in_any_order(a: Array, b: Array) -> Array:
    """`a + b` as a reduction of its own. XLA reorders, and so vectorises, only a sum that stands alone."""
    pair = lax.select(
        lax.eq(lax.iota(np.int32, 2), np.int32(0)), lax.broadcast(a, (2,)), lax.broadcast(b, (2,))
    )
    return lax.reduce(pair, np.float64(-0.0), lambda x, y: lax.add(x, y), (0,))
