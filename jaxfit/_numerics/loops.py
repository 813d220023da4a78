"""Map a function of one fit, or of one row of one fit, over a batch as a single fused loop.

The function is written with small arrays and no batch axes. It and its derivatives of every order are
unrolled into scalars when they are compiled; a function too large for that goes through `vmap`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxfit._numerics.batches import batch_shape
from jaxfit._numerics.devices import across_devices
from jaxfit._numerics.emit import Shape, as_scalars, emit
from jaxfit._numerics.rules import Function, only, pruning, pull_back, push_forward

_FEW, _MANY = 7, 18
"""The products of so few columns always suit one fused loop, and those of more than so many never do."""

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
    sums = _loop(fn, args, rank + 1, (*batch_shape(args, rank), 1))
    return across_devices(lax.psum, jax.tree.map(lambda x: x.squeeze(rank), sums))


def fuses(columns: int, fn: Function, rank: int, shared: Any, *rows: Any) -> bool:
    """Whether `sum_rows` suits an `fn` that multiplies so many columns in pairs. If not, store them."""
    if columns <= _FEW or columns > _MANY:
        return columns <= _FEW
    return as_scalars(jax.make_jaxpr(fn)(cores(shared, rank), *cores(rows, rank + 1)), True) is not None


def sum_outer(fn: Function, rank: int, shared: Any, *rows: Any) -> Array:
    """`sum_rows` of the outer product of the two vectors that `fn` gives."""
    u, v = jax.eval_shape(fn, cores(shared, rank), *cores(rows, rank + 1))

    def columns(*xs: Any) -> list[Array]:  # Kept apart, they leave the derivatives no short axis to sum over.
        u, v = fn(*xs)
        return [u * x for x in v]

    def product(*xs: Any) -> Array:  # The transposes of a matrix product are matrix products.
        u, v = fn(*xs)
        return u[:, None] @ v[None]

    if v.size <= 2:
        return jnp.stack(sum_rows(columns, rank, shared, *rows), -1)
    if min(u.size, v.size) <= _MANY:
        return sum_rows(product, rank, shared, *rows)
    u, v = per_row(fn, rank, shared, *rows)
    return across_devices(lax.psum, u.mT @ v)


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
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return [jax.core.ShapedArray(lead + x.shape, x.dtype, sharding=whole) for lead, x in zip(leads, shapes)]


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


@pruning
def _prune(used: list[bool], avals: list[Any], fn: Any, rank: int, leads: Sequence[Shape]) -> Any:
    # With the operands that no output needs go the loops behind them, such as those of unused derivatives.
    fn, leads, shapes = only(fn, used), tuple(itertools.compress(leads, used)), cores(avals, rank)
    _, kept = partial_eval.dce_jaxpr(jax.make_jaxpr(fn)(*shapes).jaxpr, True)
    if all(kept) or batch_shape([*itertools.compress(avals, kept)], rank) != batch_shape(avals, rank):
        return [True] * len(avals), {"fn": fn, "leads": leads}

    def narrow(*xs: Array) -> Any:
        given = iter(xs)
        return fn(*(next(given) if flag else jnp.zeros_like(x) for x, flag in zip(shapes, kept)))

    return kept, {"fn": jax.jit(narrow), "leads": leads}


def _lowering(platform: str) -> Callable[..., Any]:
    def lower(*operands: Array, fn: Any, rank: int, leads: Sequence[Shape]) -> list[Array]:
        return emit(fn, jax.make_jaxpr(fn)(*cores(operands, rank)), operands, leads, platform)

    return mlir.lower_fun(lower, multiple_results=True)


mlir.register_lowering(_loop_p, _lowering("cpu"), platform="cpu")
mlir.register_lowering(_loop_p, _lowering("gpu"))
partial_eval.dce_rules[_loop_p] = _prune
batching.primitive_batchers[_loop_p] = _batch
ad.primitive_jvps[_loop_p] = _jvp
ad.primitive_transposes[_loop_p] = _transpose
