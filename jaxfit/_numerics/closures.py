"""Carry a user's function across the seal, together with the arrays that it closes over."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit._numerics.rules import Function
from jaxfit._numerics.seal import wide


@dataclasses.dataclass(frozen=True)
class Traced:
    """A function traced in float64, which takes the arrays that it captured as its first argument.

    Two are equal, and so share compiled code, if the same functions traced to the same program.
    """

    recipe: tuple
    text: str
    jaxpr: Any = dataclasses.field(compare=False)
    tree: Any = dataclasses.field(compare=False)

    def __call__(self, captured: list[Array], *args: Any) -> Any:
        captured = [x.astype(var.aval.dtype) for x, var in zip(captured, self.jaxpr.constvars)]
        return jax.tree.unflatten(self.tree, jax.core.eval_jaxpr(self.jaxpr, captured, *args))

    def __reduce__(self) -> tuple:
        return _retrace, self.recipe


def trace(fn: Function, static: Hashable, *shapes: tuple[int, ...]) -> tuple[Traced, list[Any]]:
    """Trace `fn(static, *arrays)` afresh, since a value that it closes over may have changed."""
    with wide():
        arrays = [jax.ShapeDtypeStruct(shape, float) for shape in shapes]
        closed, out = jax.make_jaxpr(lambda *xs: fn(static, *xs), return_shape=True)(*arrays)
    captured = [x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts]
    return Traced((fn, static, *shapes), str(closed.jaxpr), closed.jaxpr, jax.tree.structure(out)), captured


def _retrace(*recipe: Any) -> Traced:
    return trace(*recipe)[0]
