"""What all results share."""

import dataclasses
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxfit._interface.status import Status, has_values
from jaxfit._numerics.batches import expand
from jaxfit._numerics.derivatives import known
from jaxfit._numerics.seal import from_bits, to_bits


def static(**options: Any) -> Any:
    """A field that is part of a result's structure rather than one of its arrays."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class _Pytree:
    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)
        jax.tree_util.register_dataclass(cls)


class Result(_Pytree):
    """A frozen pytree with one entry for each fit of a batch. It indexes like that batch: `fit[3]`."""

    status: Array
    """How each fit ended, as an array of `Status`."""
    _bits: dict[str, Any] | None = None

    _exact: ClassVar[tuple[str, ...]] = ()
    """Fields that methods need unrounded. Their float64 bits rest in `_bits`, and they carry the tangent."""

    @property
    def ok(self) -> Array:
        """Whether each answer is unique and was found."""
        return self.status == Status.OK.value

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch."""
        return self.status.shape

    def filled(self, value: ArrayLike) -> Self:
        """This result with `value` for the NaNs of `EMPTY` and `INVALID` fits, in its methods too."""

        def fill(x: Any) -> Any:
            if isinstance(x, Result):
                return x.filled(value)
            xp = np if isinstance(x, np.ndarray | np.generic) and np.isscalar(value) else jnp
            return xp.where(expand(has_values(self.status), x), x, xp.asarray(value, x.dtype))

        return self._map(fill, self._public())

    def __len__(self) -> int:
        return len(self.status)

    def __bool__(self) -> bool:
        raise TypeError("a result has no truth value: use .ok")

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        index = index if isinstance(index, tuple) else (index,)
        tail = () if any(i is ... for i in index) else (...,)
        rank, traced = self.status.ndim, any(isinstance(i, jax.core.Tracer) for i in index)

        def pick(x: Any) -> Any:  # A part that the whole batch shares is stored once.
            x = (jnp if traced else x.__array_namespace__()).broadcast_to(x, self.shape + x.shape[rank:])
            return x[index + tail + (slice(None),) * (x.ndim - rank)]

        return jax.tree.map(pick, self)

    def __repr__(self) -> str:
        def show(name: str, x: Any) -> str:
            if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray | np.generic):
                return repr(x)
            if name == "status" and x.dtype == np.int32:
                counts = dict(zip(*np.unique(x, return_counts=True)))
                return " + ".join(f"{n} " * (x.ndim > 0) + Status(s).name for s, n in counts.items())
            return np.array2string(np.asarray(x), precision=6, threshold=12, edgeitems=2, separator=", ")

        fields = [f"{name}={show(name, getattr(self, name))}," for name in (*self._public(), "status")]
        return "\n    ".join([f"{type(self).__name__}(", *"\n".join(fields).split("\n")]) + "\n)"

    def _arrays(self) -> list[str]:
        fields = dataclasses.fields(self)
        return [f.name for f in fields if not f.metadata and f.name not in ("status", "_bits")]

    def _public(self) -> list[str]:
        return [name for name in self._arrays() if name[0] != "_"]

    def _replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def _map(self, fn: Any, names: list[str]) -> Self:
        """Apply `fn` to the floating-point arrays and the inner results of the named fields."""

        def visit(x: Any) -> Any:
            return fn(x) if isinstance(x, Result) or jnp.issubdtype(x.dtype, jnp.floating) else x

        fields = {name: getattr(self, name) for name in names}
        return self._replace(**jax.tree.map(visit, fields, is_leaf=is_result))

    def _closed(self, dtype: DTypeLike) -> Self:
        """Leave the seal: keep the exact bits, round, and only now insert the NaNs."""
        bits = self._bits or {name: jax.tree.map(to_bits, getattr(self, name)) for name in self._exact}
        rounded = self._map(lambda x: x._closed(dtype) if is_result(x) else x.astype(dtype), self._arrays())
        return rounded._replace(_bits=bits).filled(jnp.nan)

    def _opened(self) -> Self:
        """Enter the seal: float64 everywhere, and no NaN."""
        clean = self.filled(0)
        wide = clean._map(lambda x: x._opened() if is_result(x) else x.astype(float), self._arrays())
        carriers = {name: getattr(wide, name) for name in self._exact}
        exact = jax.tree.map(lambda bits, x: known(from_bits(bits), x), self._bits, carriers)
        return wide._replace(_bits=None, **exact)


def is_result(x: Any) -> bool:
    """Whether `x` is a result, for use as `is_leaf`."""
    return isinstance(x, Result)
