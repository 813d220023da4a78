"""Run a function in float64 under any JAX transformation, whether or not x64 is on.

A bare `jax.enable_x64` block is not enough: JAX differentiates, batches and lowers after the block has
closed. So the function is the parameter of one primitive, whose every rule either reopens the block or
binds the primitive again around a transformed function.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxfit._numerics.batches import vectorized
from jaxfit._numerics.lapack import without_deadlock
from jaxfit._numerics.rules import Function, only, pruning, pull_back, push_forward

_sealed_p = Primitive("sealed")
_sealed_p.multiple_results = True


def sealed(fn: Function, args: tuple, stages: tuple[Function, Function] | None = None) -> Any:
    """`fn(*args)` with x64 on. The caller keeps float64 out of `args` and the result if x64 is off.

    All arrays lead with equally many batch axes, which `fn` broadcasts. `vmap` adds one more, so `fn` always
    sees a batch, and a branch on it stays a branch.

    With `stages = (solve, finish)`, derivatives are those of `finish(solve(*args), *args)` with the
    solution held fixed. So a solver is run once and never differentiated.
    """
    leaves, tree = jax.tree.flatten(args)
    axes = _varies_over([jax.typeof(x) for x in leaves])
    leaves = [
        lax.pcast(x, tuple(axes - jax.typeof(x).mat.varying), to="varying") if axes else x for x in leaves
    ]

    def flat(f: Function, extra: int = 0) -> Function:
        return lambda *xs: f(*xs[:extra], *jax.tree.unflatten(tree, xs[extra:]))

    return _bind(flat(fn), leaves, True, stages and (flat(stages[0]), flat(stages[1], extra=1)))


@contextlib.contextmanager
def wide() -> Iterator[None]:
    """The settings under which sealed functions are traced, whatever the caller's are."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
        jax.disable_jit(False),
        # JAX 0.10 tells an unset mesh from an empty one, and would trace each kernel again to lower it.
        jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()),
    ):
        yield


def to_bits(x: Array) -> Array:
    """Float64 as `(..., 2)` uint32, which JAX leaves alone with x64 off."""
    return lax.bitcast_convert_type(x, jnp.uint32)


def from_bits(bits: Array) -> Array:
    """The inverse of `to_bits`, as elementwise steps that fuse with their consumer."""
    low, high = (half.astype(jnp.uint64) for half in jnp.unstack(bits, axis=-1))
    return lax.bitcast_convert_type(high << 32 | low, jnp.float64)


def _varies_over(avals: Sequence[Any]) -> frozenset:
    """The axes of a caller's `shard_map` along which devices differ. Inside the seal, that is not tracked."""
    return frozenset().union(*(aval.mat.varying for aval in avals))


def _varying(avals: Sequence[Any], axes: Any) -> list[Any]:
    return [aval.update(manual_axis_type=aval.mat.update(varying=frozenset(axes))) for aval in avals]


def _outputs(fn: Function, operands: Sequence[Any]) -> Any:
    with wide():
        return jax.eval_shape(fn, *_varying(operands, ()))


def _bind(fn: Function, operands: Sequence[Any], broadcasts: bool = False, stages: Any = None) -> Any:
    fn = jax.jit(fn)  # One trace serves shapes and lowering.
    out = _sealed_p.bind(*operands, fn=fn, broadcasts=broadcasts, stages=stages)
    return jax.tree.unflatten(jax.tree.structure(_outputs(fn, [jax.typeof(x) for x in operands])), out)


@_sealed_p.def_abstract_eval
def _abstract_eval(*avals: Any, fn: Function, **_: Any) -> list[Any]:
    with wide():
        return _varying(jax.make_jaxpr(fn)(*_varying(avals, ())).out_avals, _varies_over(avals))


@_sealed_p.def_impl
def _impl(*operands: Array, **params: Any) -> Any:
    # With debug_nans on, JAX would come back here for ever in search of the operation that made a NaN.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return jax.jit(functools.partial(_sealed_p.bind, **params))(*operands)


def _lower(ctx: Any, *operands: Any, fn: Function, **_: Any) -> Any:
    ctx = without_deadlock(ctx)
    ctx = ctx.replace(avals_in=_varying(ctx.avals_in, ()), avals_out=_varying(ctx.avals_out, ()))
    with wide():
        whole = jax.make_jaxpr(fn)(*ctx.avals_in)
        live = partial_eval.dce_jaxpr(whole.jaxpr, True, instantiate=True)[0]  # Loops are slow to write out.
        return mlir.lower_fun(functools.partial(jax.core.eval_jaxpr, live, whole.consts))(ctx, *operands)


def _batch(
    operands: Sequence[Array], axes: Sequence[Any], fn: Function, broadcasts: bool, stages: Any
) -> Any:
    operands = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)]
    fn = fn if broadcasts else jax.jit(vectorized(fn, 1))
    out = _sealed_p.bind(*operands, fn=fn, broadcasts=broadcasts, stages=stages)
    return [x[0] if len(x) == 1 else x for x in out], [None if len(x) == 1 else 0 for x in out]


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], fn: Function, broadcasts: bool, stages: Any
) -> Any:
    if stages:
        fn, solution = _solve_apart(stages[0], stages[1], operands)
        operands = [*operands, *solution]
    out = _sealed_p.bind(*operands, fn=fn, broadcasts=broadcasts, stages=None)
    return out, push_forward(fn, operands, tangents, out, lambda derived, xs, _: _bind(derived, xs))


def _solve_apart(solve: Function, finish: Function, operands: Sequence[Any]) -> tuple[Function, list[Array]]:
    """Bind the solver alone. Return its solution as bits, and `finish` as a function of operands and bits."""
    operands, solve = lax.stop_gradient(list(operands)), jax.jit(solve)
    shapes, tree = jax.tree.flatten(_outputs(solve, [jax.typeof(x) for x in operands]))
    packed = [shape.dtype == np.float64 for shape in shapes]
    count = len(operands)

    def pack(*xs: Array) -> list[Array]:
        return [to_bits(x) if p else x for x, p in zip(jax.tree.leaves(solve(*xs)), packed)]

    def rest(*xs: Array) -> Any:
        solution = [from_bits(x) if p else x for x, p in zip(xs[count:], packed)]
        return finish(jax.tree.unflatten(tree, solution), *xs[:count])

    return jax.jit(rest), _bind(pack, operands, broadcasts=True)


def _transpose(cotangents: Sequence[Any], *operands: Any, fn: Function, **_: Any) -> list[Any]:
    return pull_back(fn, operands, cotangents, lambda derived, xs, _: _bind(derived, xs))


@pruning
def _prune(used: list[bool], avals: list[Any], fn: Function, stages: Any, **_: Any) -> Any:
    stages = stages and (stages[0], only(stages[1], used))
    return [True] * len(avals), {"fn": only(fn, used), "stages": stages}


mlir.register_lowering(_sealed_p, _lower)
partial_eval.dce_rules[_sealed_p] = _prune
batching.primitive_batchers[_sealed_p] = _batch
ad.primitive_jvps[_sealed_p] = _jvp
ad.primitive_transposes[_sealed_p] = _transpose
