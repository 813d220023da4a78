"""The boundary between a public function and its mathematics.

A kernel is written for float64 arithmetic on arrays with equally many batch axes. This module makes that
true: it aligns the batch axes, carries float64 across the seal, compiles, and rounds what comes back.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._interface.inputs import Deferred
from jaxfit._numerics.batches import in_parts_on_cpu
from jaxfit._numerics.devices import Layout, on_shards
from jaxfit._numerics.rules import Function
from jaxfit._numerics.seal import from_bits, sealed
from jaxfit._result import is_result

_FLOAT64 = np.dtype(np.float64)
# A solver's scratch is a few times the size of its result. Where that rivals the data, as for short sets, a
# CPU works on so many bytes at once, and reuses the scratch for one part of the batch after another.
_SCRATCH, _RIVALS, _AT_ONCE = 3, 1 / 6, 2**23


class Argument(NamedTuple):
    """One array argument of a kernel, or one pytree of like arrays."""

    name: str
    rank: int | None
    """How many axes follow the batch axes; `None` if it has no batch axes. Results know their own."""
    is_data: bool = True
    """Data sets the precision of the result. Weights and options do not."""
    rows: bool = True
    """Whether the first of those axes, if there is one, holds rows that devices may share out."""
    of_results: bool = False
    """Whether the rank applies to a result too, whose last batch axis is then the rows."""

    parts: tuple["Argument", ...] = ()
    """If the argument is a tuple of unlike arguments, those."""

    def rank_of(self, x: Any) -> int:
        """The number of axes that follow the batch axes of an array or result."""
        if is_result(x) and not self.of_results:
            return 0
        return len(x.shape) if self.rank is None else self.rank

    def has_rows(self, x: Any) -> bool:
        return self.rows and bool(self.rank) and (self.of_results or not is_result(x))


POINTS, WEIGHTS = Argument("points", 2), Argument("weights", 1, is_data=False)
CAPTURED = Argument("what a function closes over", None, is_data=False)


class _Bits(NamedTuple):
    """Float64 from the host, disguised from JAX."""

    bits: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bits.shape[:-1]


def _parts(args: tuple, out: Any) -> int:
    data, result = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) for tree in (args, out))
    return (data + _SCRATCH * result) // _AT_ONCE if result > max(_RIVALS * data, _AT_ONCE) else 1


def _is_node(x: Any) -> bool:
    return is_result(x) or isinstance(x, _Bits)


def _open(x: Any) -> Any:
    return from_bits(x.bits) if isinstance(x, _Bits) else x


def opened(fn: Function, options: dict[str, Any]) -> Function:
    """One of a kernel's functions, as it runs inside the seal."""
    return lambda *args: fn(*jax.tree.map(_open, args, is_leaf=_is_node), **options)


def _disguise(x: Any) -> Any:
    if getattr(x, "dtype", None) != _FLOAT64:
        return x
    return _Bits(np.ascontiguousarray(x).view(np.uint32).reshape(*x.shape, 2))


class Call(NamedTuple):
    """What a kernel returns if its weights are `Deferred`."""

    kernel: "Kernel"
    args: tuple
    options: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """`run(*args, **options)`, compiled. Arguments are positional, and options are hashable keywords."""

    run: Function
    arguments: tuple[Argument, ...]
    stages: tuple[Function, Function] | None = None
    """`run` in two halves: `solve(*args)`, which is never differentiated, and `finish(solution, *args)`."""
    keeps_rows: bool = False
    """Whether the result has a value for each row."""
    sketch: tuple[tuple[str, Any], ...] = ()
    """Options for a quick fit to a minimal sample."""

    @functools.cached_property
    def weights_at(self) -> Any:
        return next((i for i, about in enumerate(self.arguments) if about.name == "weights"), None)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if (at := self.weights_at) is not None and isinstance(args[at], Deferred):
            return Call(self, (*args[:at], args[at].weights, *args[at + 1 :]), options)
        leaves = jax.tree.leaves(args)
        static = tuple(options.items()), self._placed(args, leaves[0])
        if not any(x.dtype == _FLOAT64 for x in leaves):
            return self._compiled(args, static, False)
        data = jax.tree.leaves([x for x, about in _described(args, self.arguments) if about.is_data])
        is_wide = any(x.dtype == _FLOAT64 for x in data)
        if jax.enable_x64.value:
            return self._compiled(args, static, is_wide)
        if is_wide and not any(isinstance(x, jax.core.Tracer) for x in leaves):
            with jax.enable_x64(True), jax.core.eval_context():
                return jax.tree.map(np.asarray, self._compiled(args, static, True))
        args = jax.tree.map(lambda x: x if is_result(x) else _disguise(x), args, is_leaf=is_result)
        return self._compiled(args, static, False)

    def _placed(self, args: tuple, leaf: Any) -> Layout | None:
        """How the first argument lies on a mesh, if it is at hand and is split."""
        if isinstance(leaf, jax.core.Tracer) or not any(
            spec := getattr(getattr(leaf, "sharding", None), "spec", ())
        ):
            return None
        spec = (*spec, *[None] * leaf.ndim)
        first, about = next(_described(args, self.arguments))
        rank = len(first.shape) - about.rank_of(first)
        return Layout(spec[:rank], spec[rank] if about.has_rows(first) else None)

    @functools.cached_property
    def _compiled(self) -> Function:
        def run(args: tuple, static: tuple, is_wide: bool) -> Any:
            return self._run(args, dict(static[0]), static[1], np.float64 if is_wide else np.float32)

        run.__name__ = run.__qualname__ = self.run.__name__.strip("_")
        return jax.jit(run, static_argnums=(1, 2))

    def _run(self, args: tuple, options: dict[str, Any], placed: Layout | None, dtype: type) -> Any:
        args, rank = self._aligned(args)
        has_rows = tuple(about.has_rows(x) for x, about in zip(args, self.arguments))
        after_batch = jax.tree.leaves(args)[0].ndim - rank

        def batch_rank(args: tuple) -> int:  # `vmap` may have added to it.
            return jax.tree.leaves(args[-len(has_rows)])[0].ndim - after_batch

        def close(x: Any) -> Any:
            return x._closed(dtype) if is_result(x) else x.astype(dtype) if x.dtype == float else x

        def closed(fn: Function) -> Function:
            return lambda *args: jax.tree.map(close, opened(fn, options)(*args), is_leaf=is_result)

        def in_parts(fn: Function) -> Function:
            whole = jax.jit(fn)  # One trace serves to size the parts, and to run if there is only one.
            return lambda *args: in_parts_on_cpu(
                whole, args, batch_rank(args), _parts(args, whole.eval_shape(*args))
            )

        def spread(fn: Function, *solution: bool) -> Function:
            return lambda *args: on_shards(
                fn, args, solution + has_rows, batch_rank(args), self.keeps_rows, placed
            )

        if self.stages is None:
            return sealed(spread(closed(self.run)), args)
        solve, finish = self.stages
        stages = spread(in_parts(opened(solve, options))), spread(closed(finish), False)
        return sealed(spread(in_parts(closed(self.run))), args, stages)

    def _aligned(self, args: tuple) -> tuple[tuple, int]:
        """Give all arguments equally many batch axes."""

        def batch_of(x: Any, about: Argument) -> tuple[int, ...]:
            return x.shape[: len(x.shape) - about.rank_of(x)]

        shapes = [(about.name, batch_of(x, about)) for x, about in _described(args, self.arguments)]
        try:
            rank = len(jnp.broadcast_shapes(*(shape for _, shape in shapes)))
        except ValueError:
            listed = ", ".join(f"{name} {shape}" for name, shape in shapes if shape)
            raise ValueError(f"the batch shapes do not broadcast: {listed}") from None

        def lift(x: Any, about: Argument) -> Any:
            return jax.tree.map(lambda leaf: leaf[(None,) * (rank - len(batch_of(x, about)))], x)

        tree = jax.tree.structure(args, is_leaf=_is_node)
        return jax.tree.unflatten(tree, [lift(*pair) for pair in _described(args, self.arguments)]), rank


def _described(args: tuple, arguments: tuple[Argument, ...]) -> Iterator[tuple[Any, Argument]]:
    """Each array or result among the arguments, with what is known of it."""
    for arg, about in zip(args, arguments, strict=True):
        if about.parts and arg is not None:
            yield from _described(arg, about.parts)
        else:
            yield from ((x, about) for x in jax.tree.leaves(arg, is_leaf=_is_node))


def staged(solve: Function, vary: Function, finish: Function, *arguments: Argument, **sketch: Any) -> Kernel:
    """The kernel `finish(solve(*args), *args)`, whose derivatives do not come from the solver.

    `vary(solution, *args)` returns the solution with its derivatives attached, and is only differentiated.
    """

    @functools.wraps(finish)
    def run(*args: Any, **options: Any) -> Any:
        return finish(solve(*args, **options), *args, **options)

    def smooth(solution: Any, *args: Any, **options: Any) -> Any:
        return finish(vary(solution, *args, **options), *args, **options)

    return Kernel(run, arguments, (solve, smooth), sketch=tuple(sketch.items()))
