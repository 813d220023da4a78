"""Keep the NaNs of a user's function out of its derivatives.

The chain rule gives `0 * inf` at a square root of zero, an exponential that overflows, or a branch that
`where` does not take. A step whose operands or value are singular is held constant, to all orders.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxfit._numerics.derivatives import gate
from jaxfit._numerics.unroll import FUNCTIONS

SINGULAR_AT_ZERO = {"cbrt", "log", "pow", "rsqrt", "sqrt"}
_NONLINEAR = {*FUNCTIONS, *SINGULAR_AT_ZERO, "div", "integer_pow", "mul", "square"}


def guarded(jaxpr: Any, consts: Sequence[Any], *args: Any) -> list[Any]:
    """The outputs of a program. Its loops and its own derivative rules are left as they are."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args]))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [var.val if isinstance(var, Literal) else values[var] for var in variables]

    for eqn in jaxpr.eqns:
        operands, name = read(eqn.invars), eqn.primitive.name
        if name == "jit":
            values.update(
                zip(eqn.outvars, guarded(eqn.params["jaxpr"].jaxpr, eqn.params["jaxpr"].consts, *operands))
            )
            continue
        params = eqn.primitive.get_bind_params(eqn.params)
        if name in _NONLINEAR and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
            is_regular = jnp.isfinite(eqn.primitive.bind(*lax.stop_gradient(operands), **params))
            for x in operands:
                is_regular &= jnp.isfinite(x)
            if name in SINGULAR_AT_ZERO:
                is_regular &= operands[0] != 0
            out = gate(is_regular, eqn.primitive.bind(*gate(is_regular, operands), **params))
        else:
            out = eqn.primitive.bind(*operands, **params)
        values.update(zip(eqn.outvars, out if eqn.primitive.multiple_results else [out]))
    return read(jaxpr.outvars)
