"""Work on part of a batch at a time.

Arguments are pytrees whose arrays lead with the batch axes, each of full length or of length one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

T = TypeVar("T")

# How many numbers of the data to hold in float64 at once: what fits a cache, or what keeps a GPU busy.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**19, 2**24
BLOCK = 1008
"""A chunk of rows is an odd multiple of this, and so is `handy`."""


def expand(x: Array, like: Array) -> Array:
    """Append axes to one value for each fit, so that it broadcasts against `like`."""
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def select(condition: Array, a: T, b: T) -> T:
    """`a` for the fits where the condition holds, and `b` for the others."""
    return jax.tree.map(lambda x, y: jnp.where(expand(condition, y), x, y), a, b)


def batch_shape(args: Any, rank: int) -> tuple[int, ...]:
    """The shape to which the first `rank` axes of all arrays broadcast."""
    return jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(args)))


def in_loop(state: T, data: Any) -> tuple[T, Any]:
    """A loop's state and data, tied together. Otherwise XLA hoists a float64 copy of the data."""
    return lax.optimization_barrier((state, data))


def vectorized(fn: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """`vmap` over `rank` leading axes that broadcast, without copying what is shared."""
    if rank == 0:
        return fn

    def mapped(*args: Any) -> Any:
        (size,) = batch_shape(args, 1)
        axes = jax.tree.map(lambda x: None if len(x) != size else 0, args)
        args = jax.tree.map(lambda x: x[0] if len(x) != size else x, args)
        return jax.vmap(vectorized(fn, rank - 1), axes)(*args)

    return mapped


def handy(size: int) -> int:
    """A size near this one that threads share evenly, and at which arrays do not compete for cache lines."""
    return (size + 15) // 32 * 32 + 16 if size > 128 else max(size, 1)


def in_parts(fn: Callable[..., T], args: tuple, rank: int, parts: int) -> T:
    """`fn(*args)`, computed on about so many parts of the batch in turn."""
    batch = batch_shape(args, rank)
    if parts <= 1 or math.prod(batch) <= 1:
        return fn(*args)
    axis, length = batch.index(max(batch)), max(batch)
    size = min(handy(-(-length // parts)), length)

    @jax.jit
    def part(start: Array) -> T:
        return in_parts(fn, jax.tree.map(lambda x: _cut(x, start, size, axis), args), rank, parts // length)

    def step(i: Array, out: T) -> T:
        start = jnp.minimum(i * size, length - size)  # The last part overlaps the one before.
        return jax.tree.map(
            lambda whole, x: lax.dynamic_update_slice_in_dim(whole, x, start, axis), out, part(start)
        )

    # What the batch shares comes out with length one, and each part overwrites it.
    out = jax.tree.map(lambda x: jnp.empty(x.shape, x.dtype), jax.eval_shape(fn, *args))
    return lax.fori_loop(np.int64(0), -(-length // size), step, out)


def in_parts_on_cpu(fn: Callable[..., T], args: tuple, rank: int, parts: int) -> T:
    """`in_parts` on a CPU, where fresh scratch memory is slow to touch, and `fn(*args)` elsewhere."""
    if parts <= 1:
        return fn(*args)

    @jax.custom_jvp  # Derivatives would keep what each part stores, and so gain nothing.
    def parted(*args: Any) -> T:
        return lax.platform_dependent(*args, cpu=lambda *xs: in_parts(fn, xs, rank, parts), default=fn)

    parted.defjvp(functools.partial(jax.jvp, fn))
    return parted(*args)


def in_chunks(fn: Callable[..., T], args: tuple, rank: int, width: int, least: int = 1) -> T:
    """`fn(*args)`, which is a sum over rows of `width` numbers, on a chunk of at `least` so many at a time.

    The axis of rows follows the batch axes. Arrays that have length one there are passed whole.
    """
    if math.prod(batch_shape(args, rank + 1)) * width <= _CHUNK_ON_CPU:
        return fn(*args)
    cpu, gpu = (
        functools.partial(_in_chunks, fn, rank, width, max(size, least * width))
        for size in (_CHUNK_ON_CPU, _CHUNK_ON_GPU)
    )
    return lax.platform_dependent(args, cpu=cpu, default=gpu)


def _in_chunks(fn: Callable[..., T], rank: int, width: int, chunk: int, args: tuple) -> T:
    *batch, length = batch_shape(args, rank + 1)
    size = (max(chunk // width, width) // BLOCK | 1) * BLOCK

    def over_rows(*args: Any) -> T:
        def block(start: Any, size: int) -> T:
            return fn(*jax.tree.map(lambda x: _cut(x, start, size, rank), args))

        def step(i: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, block(i * size, size))

        return lax.fori_loop(0, length // size, step, block(length - length % size, length % size))

    return in_parts(
        fn if length <= size else over_rows, args, rank, -(-math.prod(batch) * length * width // chunk)
    )


def _cut(x: Array, start: Any, size: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis) if x.shape[axis] > 1 else x
