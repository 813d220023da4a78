"""A user's model: traced, checked, and taken apart into rows where it treats each row alone."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from jaxfit._numerics.closures import Traced, programs, trace
from jaxfit._numerics.guards import SINGULAR_AT_ZERO, guarded
from jaxfit._numerics.rules import Function
from jaxfit._numerics.unroll import ELEMENTWISE

_MOST_OPERATIONS = 5000
_KEEP_ROWS = ELEMENTWISE | {"add_any", "broadcast_in_dim", "concatenate", "copy", "dot_general", "reduce_max"}
_KEEP_ROWS |= {"reduce_min", "reduce_sum", "slice", "split", "squeeze", "stack", "stop_gradient", "transpose"}


class _Call(NamedTuple):
    """How to call the model."""

    function: Function
    names: tuple[str, ...] | None
    takes_tuple: bool

    def __call__(self, params: Array, *x: Array) -> Array:
        named = params if self.names is None else dict(zip(self.names, params))
        return jnp.asarray(self.function(named, x if self.takes_tuple else x[0]))


@dataclasses.dataclass(frozen=True)
class Model:
    """`model(params, x)` in float64, for one row if `by_row`, and otherwise for `length` rows."""

    traced: Traced
    names: tuple[str, ...] | None
    predictors: int
    length: int | None

    @property
    def by_row(self) -> bool:
        return self.length is None

    @property
    def has_singularities(self) -> bool:
        """Whether its first derivatives need guards. Higher ones can need them for any model."""
        names = {eqn.primitive.name for program in programs(self.traced.jaxpr) for eqn in program.eqns}
        return not names.isdisjoint({*SINGULAR_AT_ZERO, "select_n"}) or not self.by_row

    def __call__(
        self, captured: list[Array], params: Array, x: tuple[Array, ...], guard: bool = True
    ) -> Array:
        x = tuple(v[None] for v in x) if self.by_row else x
        out = self.traced(captured, params, *x, run=guarded if guard else jax.core.eval_jaxpr).astype(float)
        return out[0] if self.by_row else out

    def for_length(self, length: int) -> "Model":
        """This model for so many rows."""
        if self.length is None or self.length == length:
            return self
        if _resized(self.traced, self.length) != self.traced:
            raise ValueError(
                "the model has changed since its fit, and so cannot be run on another number of rows"
            )
        traced = _resized(self.traced, length)
        if traced.captures != self.traced.captures or traced.jaxpr.outvars[0].aval.shape != (length,):
            raise ValueError(
                f"x has {length} rows, but the model is written for the {self.length} of its fit"
            )
        return dataclasses.replace(self, traced=traced, length=length)


def as_model(function: Function, names: Any, order: int, x: Any, length: int) -> tuple[Model, list[Any]]:
    """The model, and the arrays that it closes over."""
    if not callable(function):
        raise TypeError(f"model is {type(function).__name__}, but must be a function model(params, x)")
    count = len(x) if isinstance(x, tuple) else 1
    traced, captured = trace(
        _Call.__call__, _Call(function, names, isinstance(x, tuple)), (order,), *[(length,)] * count
    )
    out = traced.jaxpr.outvars[0].aval
    if out.shape != (length,) or jnp.issubdtype(out.dtype, jnp.complexfloating):
        raise ValueError(
            f"the model gives {out.str_short()} for {length} rows, but must give one real number each: "
            "write it for one fit, with no batch axes"
        )
    if _reads_past_end(traced.jaxpr):
        raise ValueError(
            f"the model indexes past the end of its {order} parameters: give start a value for each"
        )
    if (size := sum(len(program.eqns) for program in programs(traced.jaxpr))) > _MOST_OPERATIONS:
        raise ValueError(
            f"the model has {size} operations, but at most {_MOST_OPERATIONS} compile in good time: "
            "replace its Python loops by array arithmetic or jax.lax.scan"
        )
    row = _for_one_row(traced, length)
    return Model(row or traced, names, count, None if row else length), captured


def _reads_past_end(jaxpr: Any) -> bool:
    """JAX clamps such an index, and that is the only constant one for which it slices dynamically."""
    constants: set = set()
    for eqn in jaxpr.eqns:
        are_constant = [isinstance(var, Literal) or var in constants for var in eqn.invars]
        if eqn.primitive.name == "dynamic_slice" and eqn.invars[0] is jaxpr.invars[0] and are_constant[1]:
            return True
        if all(are_constant) and eqn.primitive.name in ("lt", "add", "select_n", "convert_element_type"):
            constants.update(eqn.outvars)
    return False


def _resized(traced: Traced, length: int) -> Traced:
    fn, call, params, *x = traced.recipe
    return trace(fn, call, params, *[(length,)] * len(x))[0]


@functools.lru_cache(256)
def _for_one_row(traced: Traced, length: int) -> Traced | None:
    """The model for a single row, if that gives what the whole gives. A convolution, say, does not."""
    jaxpr = traced.jaxpr
    if _follow_rows(jaxpr, [False] + [True] * (len(jaxpr.invars) - 1), length) != [True]:
        return None
    row = _resized(traced, 1)
    alike = row.captures == traced.captures and list(_numbers(row.jaxpr)) == list(_numbers(jaxpr))
    return row if alike and row.jaxpr.outvars[0].aval.shape == (1,) else None


def _follow_rows(jaxpr: Any, has_rows: list[bool], length: int) -> list[bool] | None:
    """Which outputs have an axis of rows, or `None` if a step may mix the rows or tell them apart."""
    rows = {var for var, flag in zip(jaxpr.invars, has_rows) if flag}

    def flags(variables: Any) -> list[bool]:
        return [not isinstance(var, Literal) and var in rows for var in variables]

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, flags(eqn.invars)
        before, after = ([var.aval.shape.count(length) for var in side] for side in (eqn.invars, eqn.outvars))
        outputs: list[bool] | None
        if name in ("jit", "custom_jvp_call"):
            inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            outputs = _follow_rows(inner.jaxpr, inputs, length)
        elif any(inputs):
            keeps_rows = name in _KEEP_ROWS and before == inputs and {*after} == {1}
            outputs = [True] * len(after) if keeps_rows else None
        else:
            outputs = [name == "broadcast_in_dim" and before == [0] and after == [1]] * len(after)
        if outputs is None:
            return None
        rows.update(var for var, flag in zip(eqn.outvars, outputs) if flag)
    return flags(jaxpr.outvars)


def _numbers(jaxpr: Any) -> Iterator[str]:
    """The constants of a program, through which it could know the number of rows."""
    for program in programs(jaxpr):
        for eqn in program.eqns:
            yield from (str(var.val) for var in eqn.invars if isinstance(var, Literal))
