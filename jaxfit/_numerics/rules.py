"""The derivative rules of a primitive whose parameter is a function from arrays to a list of arrays."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

Function = Callable[..., Any]
Bind = Callable[[Function, list[Any], list[int]], Sequence[Array]]
"""Binds the primitive around a derived function, given its operands and the places of its outputs."""


def _substitute(items: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, values))
    return [new.get(i, x) for i, x in enumerate(items)]


def only(fn: Function, used: Sequence[bool]) -> Function:
    """`fn` with only some of its outputs."""
    return fn if all(used) else jax.jit(lambda *xs: [*itertools.compress(jax.tree.leaves(fn(*xs)), used)])


def pruning(narrowed: Callable[..., tuple[list[bool], dict[str, Any]]]) -> Function:
    """The rule that drops unused outputs.

    `narrowed(used, avals, **params)` gives the operands that are kept, and the parameters that change.
    """

    def rule(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        eqn = rest[-1]  # What comes before it depends on the version of JAX.
        if not any(used):
            return [False] * len(eqn.invars), None
        kept, params = narrowed(used, [x.aval for x in eqn.invars], **eqn.params)
        inputs, outputs = [*itertools.compress(eqn.invars, kept)], [*itertools.compress(eqn.outvars, used)]
        return kept, eqn.replace(invars=inputs, outvars=outputs, params=eqn.params | params)

    return rule


def push_forward(
    fn: Function, operands: Sequence[Any], tangents: Sequence[Any], out: Sequence[Any], bind: Bind
) -> list[Any]:
    """The tangents of `out`, which is `fn(*operands)`. The places given to `bind` are those in `out`."""
    moving = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero]
    smooth = [i for i, x in enumerate(out) if jnp.issubdtype(x.dtype, jnp.floating)]
    count = len(operands)

    def derived(*xs: Array) -> list[Array]:
        def of_moving(*values: Array) -> list[Array]:
            leaves = jax.tree.leaves(fn(*_substitute(xs[:count], moving, values)))
            return [leaves[i] for i in smooth]

        return jax.jvp(of_moving, [xs[i] for i in moving], list(xs[count:]))[1]

    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in out]
    return _substitute(zeros, smooth, bind(derived, [*operands, *(tangents[i] for i in moving)], smooth))


def pull_back(
    fn: Function, operands: Sequence[Any], cotangents: Sequence[Any], bind: Bind, rank: int = 0
) -> list[Any]:
    """The cotangents of the linear operands, whose places `bind` is given. `fn` lacks `rank` leading axes."""
    linear = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    fixed = [i for i in range(len(operands)) if i not in linear]
    used = [i for i, c in enumerate(cotangents) if type(c) is not ad.Zero]
    avals, count = [operands[i].aval for i in linear], len(operands)

    def derived(*xs: Array) -> list[Array]:
        def of_linear(*values: Array) -> list[Array]:
            leaves = fn(*_substitute([None] * count, fixed + linear, xs[: len(fixed)] + values))
            return [leaves[i] for i in used]

        zeros = [
            jnp.zeros(
                a.shape[rank:], a.dtype, out_sharding=None if rank or not any(a.sharding.spec) else a.sharding
            )
            for a in avals
        ]
        return list(jax.vjp(of_linear, *zeros)[1](list(xs[len(fixed) :])))

    out = bind(derived, [*(operands[i] for i in fixed), *(cotangents[i] for i in used)], linear)
    return _substitute([None] * count, linear, out)
