"""Carry a user's function across the seal, together with the arrays that it closes over."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from jaxfit._numerics.rules import Function
from jaxfit._numerics.seal import wide


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function traced in float64, which takes the arrays that it captured as its first argument.

    Two are equal, and so share compiled code, if they traced to the same program.
    """

    text: str
    hidden: tuple
    """What the text leaves out: the constants of inner programs, and the code that was traced."""
    tree: Any
    recipe: tuple = dataclasses.field(compare=False)
    jaxpr: Any = dataclasses.field(compare=False)

    @property
    def captures(self) -> list[tuple[int, ...]]:
        """The shapes of the captured arrays."""
        return [var.aval.shape for var in self.jaxpr.constvars]

    def __call__(self, captured: list[Array], *args: Any, run: Function = jax.core.eval_jaxpr) -> Any:
        captured = [x.astype(var.aval.dtype) for x, var in zip(captured, self.jaxpr.constvars)]
        return jax.tree.unflatten(self.tree, run(self.jaxpr, captured, *args))

    def __reduce__(self) -> tuple:
        return _retrace, self.recipe


def trace(fn: Function, static: Any, *shapes: tuple[int, ...]) -> tuple[Traced, list[Any]]:
    """Trace `fn(static, *arrays)` afresh, since a value that it closes over may have changed."""
    with wide():
        arrays = [jax.ShapeDtypeStruct(shape, float) for shape in shapes]
        closed, out = jax.make_jaxpr(lambda *xs: fn(static, *xs), return_shape=True)(*arrays)
    inner = (
        x for program in programs(closed.jaxpr) for eqn in program.eqns for x in jax.tree.leaves(eqn.params)
    )
    hidden: tuple = tuple(np.asarray(c).tobytes() for x in inner for c in getattr(x, "consts", ()))
    hidden += tuple(getattr(x, "__code__", None) for x in jax.tree.leaves(static))
    captured = [x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts]
    return Traced(
        str(closed.jaxpr), hidden, jax.tree.structure(out), (fn, static, *shapes), closed.jaxpr
    ), captured


def programs(jaxpr: Any) -> Iterator[Any]:
    """A program, and all that it calls."""
    yield jaxpr
    for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
            yield from programs(inner)


def _retrace(*recipe: Any) -> Traced:
    return trace(*recipe)[0]
