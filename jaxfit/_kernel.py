"""The boundary between a public function and its mathematics.

A kernel is written for float64 arithmetic on arrays with equally many batch axes. This module makes that
true: it aligns the batch axes, carries float64 across the seal, compiles, and rounds what comes back.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._numerics.rules import Function
from jaxfit._numerics.seal import from_bits, sealed
from jaxfit._result import is_result

_FLOAT64 = np.dtype(np.float64)


class Argument(NamedTuple):
    """One array argument of a kernel, or one pytree of like arrays."""

    name: str
    rank: int | None
    """How many axes follow the batch axes; `None` if it has no batch axes. Results know their own."""
    is_data: bool = True
    """Data sets the precision of the result. Weights and options do not."""


POINTS, WEIGHTS = Argument("points", 2), Argument("weights", 1, is_data=False)
CAPTURED = Argument("what a function closes over", None, is_data=False)


class _Bits(NamedTuple):
    """Float64 from the host, disguised from JAX."""

    bits: Any


def _is_node(x: Any) -> bool:
    return is_result(x) or isinstance(x, _Bits)


def _open(x: Any) -> Any:
    return from_bits(x.bits) if isinstance(x, _Bits) else x


def _disguise(x: Any) -> Any:
    if getattr(x, "dtype", None) != _FLOAT64:
        return x
    return _Bits(np.ascontiguousarray(x).view(np.uint32).reshape(*x.shape, 2))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`run(*args, **options)`, compiled. Arguments are positional, and options are hashable keywords."""

    run: Function
    arguments: tuple[Argument, ...]
    stages: tuple[Function, Function] | None = None
    """`run` in two halves: `solve(*args)`, which is never differentiated, and `finish(solution, *args)`."""

    def __call__(self, *args: Any, **options: Any) -> Any:
        leaves = jax.tree.leaves(args)
        if not any(x.dtype == _FLOAT64 for x in leaves):
            return self._compiled(args, tuple(options.items()), False)
        data = jax.tree.leaves([x for x, about in zip(args, self.arguments) if about.is_data])
        is_wide = any(x.dtype == _FLOAT64 for x in data)
        if jax.enable_x64.value:
            return self._compiled(args, tuple(options.items()), is_wide)
        if is_wide and not any(isinstance(x, jax.core.Tracer) for x in leaves):
            with jax.enable_x64(True), jax.core.eval_context():
                return jax.tree.map(np.asarray, self._compiled(args, tuple(options.items()), True))
        args = jax.tree.map(lambda x: x if is_result(x) else _disguise(x), args, is_leaf=is_result)
        return self._compiled(args, tuple(options.items()), False)

    @functools.cached_property
    def _compiled(self) -> Function:
        def run(args: tuple, options: tuple, is_wide: bool) -> Any:
            return self._run(args, dict(options), np.dtype(np.float64 if is_wide else np.float32))

        run.__name__ = run.__qualname__ = self.run.__name__.strip("_")
        return jax.jit(run, static_argnums=(1, 2))

    def _run(self, args: tuple, options: dict[str, Any], dtype: np.dtype) -> Any:
        def close(x: Any) -> Any:
            return x._closed(dtype) if is_result(x) else x.astype(dtype) if x.dtype == float else x

        def opened(fn: Function) -> Function:
            return lambda *args: fn(*jax.tree.map(_open, args, is_leaf=_is_node), **options)

        def closed(fn: Function) -> Function:
            return lambda *args: jax.tree.map(close, opened(fn)(*args), is_leaf=is_result)

        stages = self.stages and (opened(self.stages[0]), closed(self.stages[1]))
        return sealed(closed(self.run), *self._aligned(args), stages)

    def _aligned(self, args: tuple) -> tuple[tuple, int]:
        """Give all arguments equally many batch axes."""

        def batch_of(x: Any, about: Argument) -> tuple[int, ...]:
            shape = x.bits.shape[:-1] if isinstance(x, _Bits) else x.shape
            return shape if is_result(x) else () if about.rank is None else shape[: len(shape) - about.rank]

        shapes = [
            (about.name, batch_of(x, about))
            for arg, about in zip(args, self.arguments, strict=True)
            for x in jax.tree.leaves(arg, is_leaf=_is_node)
        ]
        try:
            rank = len(jnp.broadcast_shapes(*(shape for _, shape in shapes)))
        except ValueError:
            listed = ", ".join(f"{name} {shape}" for name, shape in shapes if shape)
            raise ValueError(f"the batch shapes do not broadcast: {listed}") from None

        def lift(x: Any, about: Argument) -> Any:
            return jax.tree.map(lambda leaf: leaf[(None,) * (rank - len(batch_of(x, about)))], x)

        return tuple(
            jax.tree.map(functools.partial(lift, about=about), arg, is_leaf=_is_node)
            for arg, about in zip(args, self.arguments)
        ), rank


def staged(solve: Function, vary: Function, finish: Function, *arguments: Argument) -> Kernel:
    """The kernel `finish(solve(*args), *args)`, whose derivatives do not come from the solver.

    `vary(solution, *args)` returns the solution with its derivatives attached, and is only differentiated.
    """

    @functools.wraps(finish)
    def run(*args: Any, **options: Any) -> Any:
        return finish(solve(*args, **options), *args, **options)

    def smooth(solution: Any, *args: Any, **options: Any) -> Any:
        return finish(vary(solution, *args, **options), *args, **options)

    return Kernel(run, arguments, (solve, smooth))
