"""Straight-line arithmetic on scalars, each of which can stand for a whole batch."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class Scalar:
    """An input, or one step of arithmetic on earlier scalars and constants."""

    def __init__(self, dtype: np.dtype, primitive: Any = None, args: tuple = (), params: tuple = ()) -> None:
        self.dtype, self.primitive, self.args, self.params = dtype, primitive, args, params
        self.sources = [x for x in args if isinstance(x, Scalar)]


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

    @property
    def width(self) -> int:
        return max(len(self.arguments), len(self.results))

    def with_reciprocals(self, fixed: Collection[Scalar]) -> "Program":
        """With products for the quotients by what depends only on `fixed`, so that a loop divides once."""
        fixed, new = set(fixed), {x: x for x in self.arguments}
        steps = []
        for step in self.steps:
            args = tuple(new[x] if isinstance(x, Scalar) else x for x in step.args)
            new[step] = Scalar(step.dtype, step.primitive, args, step.params)
            if fixed.issuperset(step.sources):
                fixed.add(step)
            elif step.primitive is lax.div_p and step.dtype == float and step.args[1] in fixed:
                steps.append(Scalar(step.dtype, lax.div_p, (np.float64(1), args[1])))
                new[step] = Scalar(step.dtype, lax.mul_p, (args[0], steps[-1]), (("out_dtype", None),))
            steps.append(new[step])
        return Program(self.arguments, steps, [new[x] for x in self.results])

    def pruned(self) -> "Program":
        """Only the arguments and steps that the results need."""
        live = set(self.results)
        for step in reversed(self.steps):
            if step in live:
                live.update(step.sources)
        arguments, steps = ([x for x in xs if x in live] for xs in (self.arguments, self.steps))
        return Program(arguments, steps, self.results)
