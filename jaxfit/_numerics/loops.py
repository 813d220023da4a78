"""Map a function of one fit, or of one row of one fit, over a batch as a single fused loop.

The function is written with small arrays and no batch axes. It and its derivatives of every order are
unrolled into scalars when they are compiled; a function too large for that goes through `vmap`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfit._numerics.batches import batch_shape, in_chunks, vectorized
from jaxfit._numerics.rules import Function, pull_back, push_forward
from jaxfit._numerics.sums import MOST_OPERANDS, fused_sum
from jaxfit._numerics.unroll import Scalar, TooLarge, Unrolled

Shape = tuple[int, ...]
_LONG = 300  # Steps. Left to itself, XLA is slow to compile and to run a longer program.

# Operands broadcast over their `rank` leading axes. Each output has its own leading shape in `leads`, and
# is summed over the axes where that is one. So the transpose of a loop is another loop.
_loop_p = Primitive("loop")
_loop_p.multiple_results = True


def per_fit(fn: Function, rank: int, *args: Any) -> Any:
    """`fn(*args)` for each fit. All arrays lead with `rank` batch axes, which broadcast."""
    return _loop(fn, args, rank, batch_shape(args, rank))


def per_row(fn: Function, rank: int, shared: Any, *rows: Any) -> Any:
    """`fn(shared, *row)` for each row of each fit. In `rows`, the axis of rows follows the batch axes."""
    return per_fit(fn, rank + 1, jax.tree.map(lambda x: jnp.expand_dims(x, rank), shared), *rows)


def sum_rows(fn: Function, rank: int, shared: Any, *rows: Any) -> Any:
    """The sum over rows of `per_row`, in one pass."""
    args = jax.tree.map(lambda x: jnp.expand_dims(x, rank), shared), *rows
    return jax.tree.map(lambda x: x.squeeze(rank), _loop(fn, args, rank + 1, (*batch_shape(args, rank), 1)))


def _loop(fn: Function, args: tuple, rank: int, lead: Shape) -> Any:
    operands, tree = jax.tree.flatten(args)
    flat = jax.jit(lambda *xs: fn(*jax.tree.unflatten(tree, xs)))
    out: Any = jax.tree.structure(flat.eval_shape(*cores(operands, rank)))
    return jax.tree.unflatten(
        out, _loop_p.bind(*operands, fn=flat, rank=rank, leads=(lead,) * out.num_leaves)
    )


def cores(tree: Any, rank: int) -> Any:
    """The shapes and types of arrays without their `rank` leading axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[rank:], x.dtype), tree)


@_loop_p.def_abstract_eval
def _abstract_eval(*avals: Any, fn: Any, rank: int, leads: Sequence[Shape]) -> list[Any]:
    shapes = jax.tree.leaves(fn.eval_shape(*cores(avals, rank)))
    return [jax.core.ShapedArray(lead + x.shape, x.dtype) for lead, x in zip(leads, shapes)]


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], fn: Any, rank: int, leads: Sequence[Shape]
) -> Any:
    def bind(derived: Function, xs: list[Any], places: list[int]) -> Sequence[Array]:
        return _loop_p.bind(*xs, fn=jax.jit(derived), rank=rank, leads=tuple(leads[i] for i in places))

    out = _loop_p.bind(*operands, fn=fn, rank=rank, leads=leads)
    return out, push_forward(fn, operands, tangents, out, bind)


def _transpose(cotangents: Sequence[Any], *operands: Any, fn: Any, rank: int, **_: Any) -> list[Any]:
    def bind(derived: Function, xs: list[Any], places: list[int]) -> Sequence[Array]:
        leads = tuple(operands[i].aval.shape[:rank] for i in places)
        return _loop_p.bind(*xs, fn=jax.jit(derived), rank=rank, leads=leads)

    return pull_back(fn, operands, cotangents, bind, rank)


def _batch(operands: Sequence[Array], axes: Sequence[Any], fn: Any, rank: int, leads: Sequence[Shape]) -> Any:
    operands = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    size = batch_shape(operands, 1)
    return _loop_p.bind(*operands, fn=fn, rank=rank + 1, leads=tuple(size + x for x in leads)), [0] * len(
        leads
    )


def _lower(*operands: Array, fn: Any, rank: int, leads: Sequence[Shape], platform: str) -> list[Array]:
    full = jnp.broadcast_shapes(batch_shape(operands, rank), *leads)
    summed = [tuple(i for i in range(rank) if lead[i] != full[i]) for lead in leads]
    traced = jax.make_jaxpr(fn)(*cores(operands, rank))
    try:
        program = Unrolled(traced)
        if not any(summed) and not _fits_one_loop(program):
            raise TooLarge
    except TooLarge:
        return _by_vmap(fn, operands, full, summed)

    source = {
        scalar: (x, i) for x, array in zip(operands, program.inputs) for i, scalar in enumerate(array.flat)
    }
    arguments = [_entry(*source[scalar], rank) for scalar in program.arguments]
    heavy = platform == "cpu" and not any(summed) and _is_heavy(program, arguments, full)
    values = dict(zip(program.results, _one_loop(program, arguments, full) if heavy else program(arguments)))

    def entry(x: Any, axes: Shape) -> Any:
        return (x if isinstance(x, Scalar) else x.item(), x.dtype, axes)

    entries = {
        entry(x, axes): jnp.broadcast_to(values[x] if isinstance(x, Scalar) else x, full)
        for array, axes in zip(program.outputs, summed)
        for x in array.flat
    }
    along_rows = [key for key in entries if rank - 1 in key[2] and isinstance(key[0], Scalar)]
    if along_rows:
        sums = fused_sum([entries[key] for key in along_rows], platform)
        entries.update((key, x[..., None]) for key, x in zip(along_rows, sums))
    for key, x in entries.items():
        constant, dtype, axes = key
        if not isinstance(constant, Scalar) and axes:
            shape = [1 if i in axes else n for i, n in enumerate(full)]
            entries[key] = jnp.full(shape, constant * math.prod(full[i] for i in axes), dtype)
        elif axes:
            entries[key] = x.sum(axes, dtype, keepdims=True)

    def assemble(array: np.ndarray, axes: Shape, lead: Shape, aval: Any) -> Array:
        parts = [entries[entry(x, axes)].reshape(*_long(lead), 1) for x in array.flat]
        return (jnp.concatenate(parts, -1) if parts else jnp.zeros(0, aval.dtype)).reshape(lead + array.shape)

    return list(map(assemble, program.outputs, summed, leads, traced.out_avals))


def _by_vmap(fn: Function, operands: Sequence[Array], full: Shape, summed: Sequence[Shape]) -> list[Array]:
    rank = len(full)

    def whole(*xs: Array) -> list[Array]:
        lead, out = batch_shape(xs, rank), jax.tree.leaves(vectorized(fn, rank)(*xs))
        return [jnp.broadcast_to(x, lead + x.shape[rank:]).sum(axes, x.dtype, keepdims=True) for x, axes in zip(out, summed)]

    if set(summed) != {(rank - 1,)}:
        return whole(*operands)
    # Sums over rows are small, so taking the rows in chunks bounds the scratch.
    numbers = sum(math.prod(x.shape[rank:]) for x in operands if x.shape[rank - 1] > 1) or 1
    return in_chunks(whole, tuple(operands), rank - 1, numbers)


def _fits_one_loop(program: Unrolled) -> bool:
    return max(len(program.arguments), len(program.results)) < MOST_OPERANDS


def _long(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def _entry(x: Array, index: int, rank: int) -> Array:
    """One scalar of each fit, cut from the shape in which a loop joins them, so that the two steps cancel."""
    lead = x.shape[:rank]
    return lax.index_in_dim(x.reshape(*_long(lead), math.prod(x.shape[rank:])), index, -1).reshape(lead)


def _is_heavy(program: Unrolled, arguments: Sequence[Array], full: Shape) -> bool:
    """Whether a loop of its own pays. Rows are too many to store for the sake of a few steps."""
    over_rows = any(x.size > 1 and x.shape[-1] != full[-1] for x in arguments)
    return _fits_one_loop(program) and math.prod(full) >= 2 and len(program.steps) > (_LONG if over_rows else 12)


def _one_loop(program: Unrolled, arguments: Sequence[Array], full: Shape) -> list[Array]:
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


def _lowering(platform: str) -> Callable[..., Any]:
    return mlir.lower_fun(functools.partial(_lower, platform=platform), multiple_results=True)


mlir.register_lowering(_loop_p, _lowering("cpu"), platform="cpu")
mlir.register_lowering(_loop_p, _lowering("gpu"))
batching.primitive_batchers[_loop_p] = _batch
ad.primitive_jvps[_loop_p] = _jvp
ad.primitive_transposes[_loop_p] = _transpose
