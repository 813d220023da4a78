"""Write out a loop over a batch in the form that XLA compiles best."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.batches import BLOCK, batch_shape, in_chunks, stored, vectorized
from jaxfit._numerics.program import Program, Scalar
from jaxfit._numerics.rules import Function
from jaxfit._numerics.unroll import TooLarge, Unrolled

Shape = tuple[int, ...]
Places = Sequence[tuple[int, int]]
"""For each argument of a program, its operand and its flat index in that."""

_LONG = 300  # XLA's own fusion is slow to compile and to run on a program of more steps.
_LONGEST_SUM = 1000  # Beyond so many steps for each row, a sum is better left to vector arithmetic.
_MOST_OPERANDS = 120  # On a CPU, it stops fusing a reduction that has many more.
_DEEP = 8  # It may store the links of a longer chain of steps, so long sets then go in chunks.
_WIDEST_ROW = 16  # A wider result for each row is better left to vector arithmetic.
_BLOCK = BLOCK // 2  # Longer sums go block by block, so that rounding does not grow with their length.
_SHORT_ON_GPU = 32  # Up to this length, one thread should sum a whole set.


def emit(
    fn: Function, traced: Any, operands: Sequence[Array], leads: Sequence[Shape], platform: str
) -> list[Array]:
    """Map `fn` over the leading axes of the operands, and sum each output down to its shape in `leads`."""
    if not leads:
        return []
    full = jnp.broadcast_shapes(batch_shape(operands, len(leads[0])), *leads)
    rank = len(full)
    summed = [tuple(i for i, n in enumerate(full) if lead[i] != n) for lead in leads]
    try:
        unrolled = Unrolled(traced)
    except TooLarge:
        return _by_vmap(fn, operands, full, summed)
    program = unrolled.program
    is_long, sums_rows = len(program.steps) > _LONG, (rank - 1,) in summed
    is_narrow = max(len(program.arguments), len(program.results)) < _MOST_OPERANDS
    if len(program.steps) > _LONGEST_SUM if sums_rows else not is_narrow:
        return _by_vmap(fn, operands, full, summed)

    source = {x: (k, i) for k, xs in enumerate(unrolled.inputs) for i, x in enumerate(xs.flat)}
    places = [source[x] for x in program.arguments]
    shapes = (operands[k].shape[:rank] for k, _ in places)
    over_rows = any(math.prod(shape) > 1 and shape[-1] != full[-1] for shape in shapes)
    if over_rows and max(x.size for x in unrolled.outputs) > _WIDEST_ROW and not sums_rows:
        return _by_vmap(fn, operands, full, summed)
    # A loop of its own stores every output and takes microseconds to start, which a few steps on each row,
    # or on a single fit, do not repay.
    if over_rows:
        pays = len(program.steps) > 3 * _LONG
    else:
        pays = is_long or (len(program.steps) > 12 and math.prod(full) > 1)
    if set(summed) == {(rank - 1,)}:
        results = _row_sums(program, operands, places, full, platform)
    elif platform == "cpu" and pays and not any(summed):
        results = _one_loop(program, _entries(operands, places, rank), full)
    else:
        results = [jnp.broadcast_to(x, full) for x in program(_entries(operands, places, rank))]
    values = dict(zip(program.results, results))

    def assemble(scalars: np.ndarray, axes: Shape, lead: Shape, aval: Any) -> Array:
        count = np.asarray(math.prod(full[i] for i in axes), aval.dtype)
        entries = [values[x] if isinstance(x, Scalar) else jnp.full(lead, x * count) for x in scalars.flat]
        entries = [x if x.shape == lead else x.sum(axes, x.dtype, keepdims=True) for x in entries]
        return _joined(entries, lead, aval, by_choice=over_rows and not axes and not pays)

    return list(map(assemble, unrolled.outputs, summed, leads, traced.out_avals))


def _by_vmap(fn: Function, operands: Sequence[Array], full: Shape, summed: Sequence[Shape]) -> list[Array]:
    rank = len(full)

    def whole(*xs: Array) -> list[Array]:
        lead, out = batch_shape(xs, rank), jax.tree.leaves(vectorized(fn, rank)(*xs))
        return [
            jnp.broadcast_to(x, lead + x.shape[rank:]).sum(axes, x.dtype, keepdims=True)
            for x, axes in zip(out, summed)
        ]

    if set(summed) != {(rank - 1,)}:
        return whole(*operands)
    # Sums over rows are small, so taking the rows in chunks bounds the scratch.
    numbers = max(16, sum(math.prod(x.shape[rank:]) for x in operands if x.shape[rank - 1] > 1))
    return in_chunks(whole, tuple(operands), rank - 1, numbers)


def _entries(operands: Sequence[Array], places: Places, rank: int) -> list[Array]:
    """Scalars of each fit, cut from the shape that `_joined` builds, so that the two steps cancel."""
    flats = [x.reshape(*(n for n in x.shape[:rank] if n != 1), math.prod(x.shape[rank:])) for x in operands]
    return [lax.reshape(lax.index_in_dim(flats[k], i, -1), operands[k].shape[:rank]) for k, i in places]


def _joined(entries: Sequence[Array], lead: Shape, aval: Any, by_choice: bool) -> Array:
    """An array from its entries. Joined by choice, they share their steps and the loop vectorises."""
    columns = [x.reshape(*(n for n in lead if n != 1), 1) for x in entries]
    if not columns:
        return jnp.zeros(lead + aval.shape, aval.dtype)
    if not by_choice:
        return jnp.concatenate(columns, -1).reshape(lead + aval.shape)
    joined, place = columns[0], jnp.arange(len(columns))
    for i, column in enumerate(columns[1:], 1):
        joined = jnp.where(place == i, column, joined)
    return joined.reshape(lead + aval.shape)


def _row_sums(
    program: Program, operands: Sequence[Array], places: Places, full: Shape, platform: str
) -> list[Array]:
    """On a CPU, a sum is a scalar loop. So costly factors of its terms are stored by a vector loop first."""
    rank = len(full)
    varying = [x for x, (k, _) in zip(program.arguments, places) if operands[k].shape[rank - 1] > 1]
    factors, cost = program.factors(varying)
    # That loop stores its arguments too.
    storing = 4 * len(factors) + 2 * len(program.part(factors).arguments)
    if platform != "cpu" or cost < storing or math.prod(full) < _BLOCK:
        factors = []
    first, rest = program.part(factors), program.part(program.results, factors)

    def terms(arguments: Sequence[Array]) -> list[Array]:
        values = dict(zip(program.arguments, arguments))
        if factors:
            needed = [values[x] for x in first.arguments]
            values.update(
                zip(factors, _one_loop(first, needed, jnp.broadcast_shapes(*map(jnp.shape, needed))))
            )
        return rest([values[x] for x in rest.arguments])

    def sums(operands: Sequence[Array], rows: Array) -> list[Array]:
        operands = stored(operands) if factors and rows.shape != full else operands
        return [
            x[..., None] for x in _fused_sum(terms, _entries(operands, places, rank), rows.shape, platform)
        ]

    args = operands, jnp.zeros(full, bool)
    if factors or (full[-1] > 2 * _BLOCK and program.depth() > _DEEP):
        return in_chunks(sums, args, rank - 1, max(len(factors), 8) if factors else 4)
    return sums(*args)


def _fused_sum(terms: Function, arguments: Sequence[Array], full: Shape, platform: str) -> list[Array]:
    """The sum of each of `terms(arguments)` over the last axis, all in one pass over memory."""
    *batch, length = full
    if length <= 2 * _BLOCK:
        return _reduce([jnp.broadcast_to(x, full) for x in terms(arguments)], platform)
    count, rest = divmod(length, _BLOCK)
    blocks = [
        x[..., : length - rest].reshape(*x.shape[:-1], count, _BLOCK) if x.shape[-1] > 1 else x[..., None]
        for x in arguments
    ]
    partial = _fused_sum(terms, blocks, (*batch, count, _BLOCK), platform)
    sums = _fused_sum(list, partial, (*batch, count), platform)
    tail = [x[..., length - rest :] if x.shape[-1] > 1 else x for x in arguments]
    return list(map(lax.add, sums, _fused_sum(terms, tail, (*batch, rest), platform))) if rest else sums


def _reduce(terms: list[Array], platform: str) -> list[Array]:
    if len(terms) > _MOST_OPERANDS:
        return _reduce(terms[: len(terms) // 2], platform) + _reduce(terms[len(terms) // 2 :], platform)
    if not terms:
        return []
    if platform != "cpu" and 0 < terms[0].shape[-1] <= min(_SHORT_ON_GPU, 1024 // len(terms)):
        return [functools.reduce(lax.add, jnp.unstack(x, axis=-1)) for x in terms]
    wide = [x.astype(float) for x in terms]  # One reduction cannot mix precisions.
    zeros = [np.zeros((), x.dtype) for x in wide]
    sums = lax.reduce(wide, zeros, lambda a, b: list(map(lax.add, a, b)), (terms[0].ndim - 1,))
    return [total.astype(x.dtype) for total, x in zip(sums, terms)]


def _one_loop(program: Program, arguments: Sequence[Array], full: Shape) -> list[Array]:
    """Run the program as the body of a reduction, the only loop with many outputs that XLA builds on CPU.

    Left alone, XLA gives each output and each square root a loop of its own, and is five times slower.
    The reduction is over two copies of the arguments. A tag says whether a tuple is the initial value,
    arguments or results, so the answer is the same in whichever order the compiler combines them.
    """
    initial, raw, done = np.arange(3, dtype=np.int8)
    width = max(len(arguments), len(program.results))

    def pack(values: Sequence[Array]) -> list[Array]:  # Every scalar that a fit uses is exact in float64.
        return [lax.convert_element_type(x, float) for x in values]

    def unpack(slots: Sequence[Array], like: Sequence[Scalar]) -> list[Array]:
        return [lax.convert_element_type(x, scalar.dtype) for x, scalar in zip(slots, like)]

    def combine(a: list[Array], b: list[Array]) -> list[Array]:
        tag, *slots = map(functools.partial(lax.select, lax.eq(b[0], initial)), a, b)
        is_raw, results = lax.eq(tag, raw), pack(program(unpack(slots, program.arguments)))
        return [
            *map(functools.partial(lax.select, is_raw), [done, *results], [tag, *slots]),
            *slots[len(results) :],
        ]

    zeros: list[Any] = [np.float64(0)] * width
    pairs = [
        lax.broadcast_in_dim(x, (*full, 2), range(jnp.ndim(x)))
        for x in [jnp.asarray(raw), *pack(arguments), *zeros[len(arguments) :]]
    ]
    # The barrier uses every output. StableHLO's search for unused ones takes time exponential in the body.
    out = lax.optimization_barrier(lax.reduce(pairs, [initial, *zeros], combine, (len(full),)))
    return unpack(out[1:], program.results)
