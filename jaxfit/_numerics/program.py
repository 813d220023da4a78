"""Straight-line arithmetic on scalars, each of which can stand for a whole batch."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

FUNCTIONS = {"acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "digamma"}
FUNCTIONS |= {"erfc", "exp", "exp2", "expm1", "lgamma", "log", "log1p", "logistic", "pow", "sin"}
FUNCTIONS |= {"erf", "sinh", "tan", "tanh"}


class Scalar:
    """An input, or one step of arithmetic on earlier scalars and constants."""

    def __init__(self, dtype: np.dtype, primitive: Any = None, args: tuple = (), params: tuple = ()) -> None:
        self.dtype, self.primitive, self.args, self.params = dtype, primitive, args, params
        self.sources = [x for x in args if isinstance(x, Scalar)]

    @property
    def cost(self) -> int:
        """Roughly, in products."""
        name = self.primitive.name
        return 24 if name in FUNCTIONS else 6 if name in ("div", "sqrt", "rsqrt") else 1


class Program(NamedTuple):
    """The steps that lead from some scalars to others."""

    arguments: list[Scalar]
    steps: list[Scalar]
    results: list[Scalar]

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        """The results, from values of the arguments that broadcast together."""
        values = dict(zip(self.arguments, arguments))
        for step in self.steps:
            args = [values[x] if isinstance(x, Scalar) else x for x in step.args]
            if step.primitive.name in ("select_n", "clamp") and any(map(np.ndim, args)):
                args = jnp.broadcast_arrays(*args)
            values[step] = step.primitive.bind(*args, **dict(step.params))
        return [values[x] for x in self.results]

    def part(self, results: Sequence[Scalar], given: Collection[Scalar] = ()) -> "Program":
        """Only what these results need, beyond the steps that are given."""
        live = set(results)
        for step in reversed(self.steps):
            if step in live and step not in given:
                live.update(step.sources)
        arguments = [x for x in (*self.arguments, *given) if x in live]
        return Program(
            [*dict.fromkeys(arguments)], [x for x in self.steps if x in live and x not in given], [*results]
        )

    def depth(self) -> int:
        """The length of the longest chain of steps."""
        depths: dict[Scalar, int] = {}
        for step in self.steps:
            depths[step] = 1 + max((depths.get(x, 0) for x in step.sources), default=0)
        return max(depths.values(), default=0)

    def factors(self, varying: Collection[Scalar]) -> tuple[list[Scalar], int]:
        """The few steps of which the results are cheap products, and the cost of getting so far.

        Only steps that depend on the `varying` arguments count.
        """
        moving = set(varying)
        for step in self.steps:
            if not moving.isdisjoint(step.sources):
                moving.add(step)

        def stored(xs: Sequence[Scalar]) -> set[Scalar]:
            return {x for x in xs if x in moving and x not in varying}

        is_product = [x.primitive is not None and x.primitive.name == "mul" for x in self.results]
        front = stored([y for x, flag in zip(self.results, is_product) for y in (x.sources if flag else [x])])
        for step in reversed(self.steps):
            if step in front and step.cost == 1 and stored(step.sources) <= front:
                front.remove(step)
        factors = [x for x in self.steps if x in front]
        return factors, sum(x.cost for x in self.part(factors).steps if x in moving)
