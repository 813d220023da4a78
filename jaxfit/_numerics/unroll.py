"""Unroll a function of small arrays into straight-line arithmetic on scalars.

Each scalar can then stand for a whole batch, so that the batch axis is the one that a device vectorises.
Zeros and ones are folded, and repeated or unused steps dropped, so structure such as symmetry is free.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal, primitives

from jaxfit._numerics.program import Program, Scalar

_LARGEST_ARRAY = 400
_MOST_STEPS = 3000  # About a second of compilation.

FUNCTIONS = {"acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "digamma"}
FUNCTIONS |= {"erfc", "exp", "exp2", "expm1", "lgamma", "log", "log1p", "logistic", "pow", "sin"}
FUNCTIONS |= {"erf", "sinh", "tan", "tanh"}
_FOLDED = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")
}
_FOLDED |= {"and": operator.and_, "or": operator.or_, "not": operator.invert}
ELEMENTWISE = {*_FOLDED, *FUNCTIONS, "abs", "bitcast_convert_type", "ceil", "clamp", "convert_element_type"}
ELEMENTWISE |= {"div", "floor", "integer_pow", "is_finite", "max", "min", "reduce_precision", "rem", "round"}
ELEMENTWISE |= {"rsqrt", "select_n", "sign", "sqrt", "square", "xor"}
_REDUCTIONS = {"sum": "add", "max": "max", "min": "min", "and": "and", "or": "or"}


def _broadcast(x: np.ndarray, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(x, tuple({*range(len(shape))} - {*broadcast_dimensions})), shape)


def _pad(x: np.ndarray, fill: np.ndarray, padding_config: tuple) -> np.ndarray:
    for axis, (before, after, between) in enumerate(padding_config):
        places = before + (between + 1) * np.arange(x.shape[axis])
        length = before + after + max(0, (between + 1) * x.shape[axis] - between)
        source = np.full(length, -1)
        inside = (places >= 0) & (places < length)
        source[places[inside]] = np.flatnonzero(inside)
        filling = np.broadcast_to(fill, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, filling], axis).take(source, axis)
    return x


_MOVES: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "copy": lambda x: x,
    "iota": lambda dtype, shape, dimension, **_: np.indices(shape, dtype)[dimension],
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        new_sizes
    ),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        (*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)
    ],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "stop_gradient": lambda x: x,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: [np.moveaxis(x, axis, 0)[i, ...] for i in range(x.shape[axis])],
}


class TooLarge(Exception):
    """The function has a large array, many steps, or a step that is not plain arithmetic."""


class Unrolled:
    """A traced function as steps on scalars. `inputs` and `outputs` are NumPy arrays of `Scalar`s."""

    def __init__(self, traced: Any) -> None:
        self._steps: dict[tuple, Scalar] = {}
        self.inputs = [
            _elementwise(lambda _, a=a: Scalar(a.dtype), np.empty(_small(a))) for a in traced.in_avals
        ]
        self.outputs = self._call(traced, self.inputs)
        results = dict.fromkeys(x for out in self.outputs for x in out.flat if isinstance(x, Scalar))
        arguments = [x for array in self.inputs for x in array.flat]
        self.program = Program(arguments, [*self._steps.values()], [*results]).pruned()
        if len(self.program.steps) > _MOST_STEPS:
            raise TooLarge

    def _call(self, traced: Any, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        def read(var: Any) -> np.ndarray:
            return _constants(var.val, var.aval) if isinstance(var, Literal) else values[var]

        jaxpr = traced.jaxpr
        values = {var: _constants(x, var.aval) for var, x in zip(jaxpr.constvars, traced.consts)}
        values.update(zip(jaxpr.invars, args))
        for eqn in jaxpr.eqns:
            for var in eqn.outvars:
                _small(var.aval)
            out = self._equation(eqn, [read(var) for var in eqn.invars])
            for var, x in zip(eqn.outvars, out if eqn.primitive.multiple_results else [out]):
                values[var] = x if x.dtype == object else _constants(x, var.aval)
        return [read(var) for var in jaxpr.outvars]

    def _equation(self, eqn: Any, args: list[np.ndarray]) -> Any:
        name, params, dtype = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.dtype

        def step(name: str) -> Callable[..., Any]:
            return functools.partial(self._step, getattr(primitives, f"{name}_p"), _defaults(name), dtype)

        def reduce(name: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
            return np.asarray(np.frompyfunc(step(name), 2, 1).reduce(_last(x, axes), -1), object)

        if name in _MOVES:
            return _MOVES[name](*args, **params)
        if name in ELEMENTWISE:
            return _elementwise(
                functools.partial(self._step, eqn.primitive, tuple(params.items()), dtype), *args
            )
        if name == "add_any":
            return _elementwise(step("add"), *args)
        if name.removeprefix("reduce_") in _REDUCTIONS:
            return reduce(_REDUCTIONS[name.removeprefix("reduce_")], args[0], params["axes"])
        if name == "dot_general" and args[0].size and {var.aval.dtype for var in eqn.invars} == {dtype}:
            a, b = map(_batch_free_inner, args, *params["dimension_numbers"])
            products = _elementwise(step("mul"), a[:, :, None], b[:, None])
            return reduce("add", products, (3,)).reshape(eqn.outvars[0].aval.shape)
        if name in ("jit", "custom_jvp_call"):
            return self._call(params.get("jaxpr") or params["call_jaxpr"], args)
        if name == "custom_linear_solve":
            counts = params["const_lengths"]
            own = args[counts.matvec + counts.vecmat :][: counts.solve]
            return self._call(params["jaxprs"].solve, own + args[sum(counts) :])
        raise TooLarge(name)

    def _step(self, primitive: Any, params: tuple, dtype: np.dtype, *args: Any) -> Any:
        name, constant = primitive.name, [not isinstance(x, Scalar) for x in args]
        if name == "select_n" and constant[0]:
            return args[1 + int(args[0])]
        if name == "convert_element_type" and (constant[0] or args[0].dtype == dtype):
            return dtype.type(args[0]) if constant[0] else args[0]
        if all(constant) and name in _FOLDED:
            with np.errstate(all="ignore"):
                return dtype.type(_FOLDED[name](*args))
        keys = [(x.dtype, x.tobytes()) if fixed else id(x) for x, fixed in zip(args, constant)]
        if name == "select_n" and len(set(keys[1:])) == 1:
            return args[1]
        zero, one = ([fixed and x == value for x, fixed in zip(args, constant)] for value in (0, 1))
        if (name in ("mul", "div") and (zero[0] or one[1])) or (name in ("add", "sub") and zero[1]):
            return args[0]
        if (name == "mul" and (zero[1] or one[0])) or (name == "add" and zero[0]):
            return args[1]
        key = name, params, frozenset(keys) if name in ("add", "mul") else tuple(keys)
        return self._steps.setdefault(key, Scalar(dtype, primitive, args, params))


@functools.cache
def _defaults(name: str) -> tuple:
    return (("out_dtype", None),) if name == "mul" else ()


def _small(aval: Any) -> tuple[int, ...]:
    if aval.size > _LARGEST_ARRAY:
        raise TooLarge
    return aval.shape


def _elementwise(fn: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    arrays = np.broadcast_arrays(*arrays)
    return np.fromiter(map(fn, *(x.flat for x in arrays)), object, arrays[0].size).reshape(arrays[0].shape)


def _constants(value: Any, aval: Any) -> np.ndarray:
    return _elementwise(lambda x: x, np.asarray(value, aval.dtype).reshape(_small(aval)))


def _last(x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """`x` with the given axes merged into one, at the end."""
    if x.size == 0:
        raise TooLarge
    kept = [i for i in range(x.ndim) if i not in axes]
    return x.transpose(*kept, *axes).reshape(*(x.shape[i] for i in kept), -1)


def _batch_free_inner(x: np.ndarray, inner: Sequence[int], batch: Sequence[int]) -> np.ndarray:
    free = [i for i in range(x.ndim) if i not in (*inner, *batch)]
    return x.transpose(*batch, *free, *inner).reshape(
        [np.prod([x.shape[i] for i in g], dtype=int) for g in (batch, free, inner)]
    )
