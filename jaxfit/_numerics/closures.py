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
    """A function traced in float64. It is hashable, and takes its captured arrays as its first argument."""

    jaxpr: Any
    tree: Any

    def __call__(self, captured: list[Array], *args: Any) -> Any:
        return jax.tree.unflatten(
            self.tree, jax.core.eval_jaxpr(self.jaxpr, captured, *jax.tree.leaves(args))
        )


def trace(fn: Function, static: Hashable, *shapes: Any) -> tuple[Traced, list[Any], Any]:
    """Trace `fn(static, *shapes)`. Return it, the arrays that it captured, and the shape of its result."""
    with wide():
        closed, out = jax.make_jaxpr(fn, static_argnums=0, return_shape=True)(static, *shapes)
    captured = [x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts]
    return Traced(closed.jaxpr, jax.tree.structure(out)), captured, out
