"""Write out a loop over a batch in the form that XLA compiles best."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics import reducers
from jaxfit._numerics.batches import BLOCK, batch_shape, in_chunks, in_parts_on_cpu, vectorized
from jaxfit._numerics.program import Program, Scalar
from jaxfit._numerics.rules import Function
from jaxfit._numerics.unroll import TooLarge, Unrolled

Shape = tuple[int, ...]
Places = Sequence[tuple[int, int]]
"""For each argument of a program, its operand and its flat index in that."""

_LONG = 300  # XLA's own fusion is slow to compile and to run on a program of more steps.
_LONGEST_SUM = 1000  # Beyond so many steps for each row, a sum is better left to vector arithmetic.
_MOST_OPERANDS = 120  # On a CPU, it stops fusing a reduction that has many more.
_FEW_ROWS = 2048  # For so few in all, a vector loop saves less time than it takes to start.
_WIDEST_ROW = 12  # A wider result for each row is better left to vector arithmetic.
_IN_CACHE = 2**19  # A CPU does that on so many numbers at once, if there are far more.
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
    sums_rows = (rank - 1,) in summed
    if (unrolled := as_scalars(traced, sums_rows)) is None:
        return _by_vmap(fn, operands, full, summed)

    program = unrolled.program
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
        pays = len(program.steps) > (12 if len(program.results) > 1 and math.prod(full) > 1 else _LONG)
    if set(summed) == {(rank - 1,)}:
        results = [x[..., None] for x in _row_sums(program, _entries(operands, places, rank), full, platform)]
    elif platform == "cpu" and pays and not any(summed):
        results = reducers.mapped(program, _entries(operands, places, rank), full)
    else:
        results = [jnp.broadcast_to(x, full) for x in program(_entries(operands, places, rank))]
    values = dict(zip(program.results, results))

    def assemble(scalars: np.ndarray, axes: Shape, lead: Shape, aval: Any) -> Array:
        count = np.asarray(math.prod(full[i] for i in axes), aval.dtype)
        entries = [values[x] if isinstance(x, Scalar) else jnp.full(lead, x * count) for x in scalars.flat]
        entries = [x if x.shape == lead else x.sum(axes, x.dtype, keepdims=True) for x in entries]
        return _joined(entries, lead, aval, by_choice=over_rows and not axes and not pays)

    return list(map(assemble, unrolled.outputs, summed, leads, traced.out_avals))


def as_scalars(traced: Any, sums_rows: bool) -> Unrolled | None:
    """The function unrolled, unless it is better left to vector arithmetic."""
    try:
        unrolled = Unrolled(traced)
    except TooLarge:
        return None
    program = unrolled.program
    is_small = len(program.steps) <= _LONGEST_SUM if sums_rows else program.width < _MOST_OPERANDS
    return unrolled if is_small else None


def _by_vmap(fn: Function, operands: Sequence[Array], full: Shape, summed: Sequence[Shape]) -> list[Array]:
    rank = len(full)

    def whole(*xs: Array) -> list[Array]:
        lead, out = batch_shape(xs, rank), jax.tree.leaves(vectorized(fn, rank)(*xs))
        return [
            jnp.broadcast_to(x, lead + x.shape[rank:]).sum(axes, x.dtype, keepdims=True)
            for x, axes in zip(out, summed)
        ]

    if set(summed) != {(rank - 1,)}:
        kept = min((axes[0] for axes in summed if axes), default=rank)
        numbers = sum(x.size for x in jax.tree.leaves((operands, jax.eval_shape(whole, *operands))))
        parts = numbers // _IN_CACHE
        return in_parts_on_cpu(whole, tuple(operands), kept, parts if parts > 4 else 1)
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


def _row_sums(program: Program, arguments: Sequence[Array], full: Shape, platform: str) -> list[Array]:
    """The sum of each of the program's results over the last axis, all in one pass over memory."""
    *batch, length = full
    if not program.results:
        return []
    if length <= 2 * _BLOCK:
        if platform == "cpu" and program.steps and length > 1 and math.prod(full) > _FEW_ROWS:
            fixed = [x for x, value in zip(program.arguments, arguments) if value.shape[-1] == 1]
            if reducers.can_sum(quick := program.with_reciprocals(fixed)):
                return reducers.summed(quick, arguments, full)
        return _plain_sums([jnp.broadcast_to(x, full) for x in program(arguments)], platform)
    count, rest = divmod(length, _BLOCK)
    blocks = [
        x[..., : length - rest].reshape(*x.shape[:-1], count, _BLOCK) if x.shape[-1] > 1 else x[..., None]
        for x in arguments
    ]
    partial = _row_sums(program, blocks, (*batch, count, _BLOCK), platform)
    sums = _row_sums(Program(program.results, [], program.results), partial, (*batch, count), platform)
    tail = [x[..., length - rest :] if x.shape[-1] > 1 else x for x in arguments]
    return list(map(lax.add, sums, _row_sums(program, tail, (*batch, rest), platform))) if rest else sums


def _plain_sums(terms: list[Array], platform: str) -> list[Array]:
    if len(terms) > _MOST_OPERANDS:
        half = len(terms) // 2
        return _plain_sums(terms[:half], platform) + _plain_sums(terms[half:], platform)
    if platform != "cpu" and 0 < terms[0].shape[-1] <= min(_SHORT_ON_GPU, 1024 // len(terms)):
        return [functools.reduce(lax.add, jnp.unstack(x, axis=-1)) for x in terms]
    wide = [x.astype(float) for x in terms]  # One reduction cannot mix precisions.
    zeros = [np.zeros((), x.dtype) for x in wide]
    sums = lax.reduce(wide, zeros, lambda a, b: list(map(lax.add, a, b)), (terms[0].ndim - 1,))
    return [total.astype(x.dtype) for total, x in zip(sums, terms)]
