"""Keep batched LAPACK calls from deadlocking a CPU, as they can before JAX 0.11.2.

There a large batch is shared among XLA's threads by a caller that blocks one of them. With as many calls at
once as there are threads, none is left to do the work. So each call is given too little to share.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir

_SHARED = 200_000  # The fewest operations that jaxlib shares.
# A bound on its count of them for each matrix, over the order times the size of the last operand.
_COSTS = {
    lax.linalg.cholesky_p: 1,
    lax.linalg.eigh_p: 10,
    lax.linalg.lu_p: 1,
    lax.linalg.svd_p: 10,
    lax.linalg.triangular_solve_p: 1,
}


def without_deadlock(ctx: Any) -> Any:
    """The context of a lowering rule, in which those calls are safe."""
    if jax.__version_info__ >= (0, 11, 2) or "cpu" not in ctx.module_context.platforms:
        return ctx
    return _with_rules(ctx, tuple((primitive, functools.partial(_lower, primitive)) for primitive in _COSTS))


def _with_rules(ctx: Any, rules: tuple | None) -> Any:
    parameters = dataclasses.replace(ctx.module_context.lowering_parameters, override_lowering_rules=rules)
    module = ctx.module_context.replace(
        lowering_parameters=parameters, lowering_cache={}, cached_primitive_lowerings={}
    )
    return ctx.replace(module_context=module)


def _lower(primitive: Any, ctx: Any, *operands: Any, **params: Any) -> Any:
    def in_pieces(*arrays: Array) -> Any:
        *batch, rows, columns = arrays[-1].shape
        size = max(_SHARED // max(_COSTS[primitive] * arrays[0].shape[-1] * rows * columns, 1), 1)
        if math.prod(batch) <= size:
            return primitive.bind(*arrays, **params)
        flat = [lax.collapse(x, 0, len(batch)) for x in arrays]
        out = lax.map(lambda xs: primitive.bind(*xs, **params), flat, batch_size=size)
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), out)

    return mlir.lower_fun(in_pieces, primitive.multiple_results)(_with_rules(ctx, None), *operands)
