"""Spend work on the fits that need it, and none on the rest of their batch.

Arguments are pytrees whose arrays lead with the batch axes, each of full length or of length one.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._numerics.batches import handy, in_loop, select

T = TypeVar("T")

# The fewest rows that repay the start of a kernel, and the most that should wait for a slow fit.
_ROWS_ON_CPU, _ROWS_ON_GPU = (2**11, 2**15), (2**18, 2**22)
_GROUPS = 16  # Between those bounds, a batch iterates in so many.


def redo(hard: Array, careful: Callable[..., T], args: tuple, answers: T) -> T:
    """Replace the answers of the hard fits by `careful(*args)`, at a cost in proportion to their number."""
    if hard.size == 0:
        return answers
    numbers = sum(math.prod(x.shape[hard.ndim :]) for x in jax.tree.leaves(args))
    size, answers = handy(max(hard.size // 64, 2**12 // max(numbers, 1))), _in_full(answers, hard)
    if size >= hard.size:
        return lax.cond(hard.any(), lambda: select(hard, careful(*args), answers), lambda: answers)

    def once(state: tuple[Array, T]) -> tuple[Array, T]:
        return jnp.array(False), _in_groups(hard, size, lambda _, args: careful(*args), state[1], args)

    # Unlike a conditional, a loop does not copy the answers when it is skipped.
    return lax.while_loop(lambda state: state[0], once, (hard.any(), answers))[1]


def iterate(step: Callable[[T, Any], T], is_busy: Callable[[T], Array], state: T, data: Any, rows: int) -> T:
    """Apply `step(state, data)`, which reads so many rows of each fit, until no fit is busy.

    The step must leave idle fits as they are. A group of fits is set aside when most are idle, and those
    that are still busy form new groups. So a slow fit holds up one group, and not the batch.
    """
    bounds = _ROWS_ON_CPU if jax.default_backend() == "cpu" else _ROWS_ON_GPU
    fewest, most = (n // max(rows, 16) for n in bounds)
    count = is_busy(state).size
    size = handy(max(min(count // _GROUPS, most), fewest))

    def run(state: T, data: Any, left: Any = 0) -> T:
        return lax.while_loop(lambda s: is_busy(s).sum() > left, lambda s: step(*in_loop(s, data)), state)

    def one_round(state: T) -> T:
        busy = is_busy(state)
        left = jnp.where(busy.sum() > size, size // 4, 0)
        return _in_groups(busy, size, lambda state, data: run(state, data, left), state, data)

    if 2 * size > count:
        return run(state, data)
    return lax.while_loop(lambda state: is_busy(state).any(), one_round, state)


def _in_full(tree: T, like: Array) -> T:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, like.shape + x.shape[like.ndim :]), tree)


def _in_groups(chosen: Array, size: int, fn: Callable[[T, Any], T], answers: T, data: Any) -> T:
    """Update the chosen answers by `fn(answers, data)`, on one axis of so many fits at a time."""
    count, rank = chosen.size, chosen.ndim
    places = jnp.where(chosen.ravel(), jnp.cumsum(chosen.ravel()) - 1, count + size)
    queue = jnp.full(count + size, -1).at[places].set(jnp.arange(count), mode="drop")

    def one_group(i: Array, answers: T) -> T:
        where = lax.dynamic_slice_in_dim(queue, i * size, size)
        where = jnp.where(where < 0, where[0], where)  # The last group is filled with copies.
        index = jnp.unravel_index(where, chosen.shape)

        def take(x: Array) -> Array:
            if math.prod(x.shape[:rank]) == 1:
                return x.reshape(1, *x.shape[rank:])
            return x[tuple(i if n > 1 else 0 for i, n in zip(index, x.shape))]

        new = fn(*jax.tree.map(take, (answers, data)))
        return jax.tree.map(lambda x, y: x.at[index].set(y), answers, new)

    return lax.fori_loop(0, -(-chosen.sum() // size), one_group, answers)
