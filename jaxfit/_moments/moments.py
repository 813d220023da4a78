"""Sufficient statistics: moments that merge, and that stand in for their rows."""

import os
import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from jaxfit._interface.inputs import as_column, as_points, as_weights, resolution
from jaxfit._interface.status import Status, flag
from jaxfit._kernel import WEIGHTS, Argument, Kernel, staged
from jaxfit._moments.centre import Summed, summed
from jaxfit._moments.gram import Sums
from jaxfit._moments.summary import Summary
from jaxfit._moments.table import Table
from jaxfit._numerics.batches import expand
from jaxfit._numerics.derivatives import divide, known
from jaxfit._numerics.devices import across_devices
from jaxfit._numerics.eigen import diagonal, symmetric
from jaxfit._numerics.loops import per_fit, sum_rows
from jaxfit._result import Result, static

A, B = Argument("a", 2), Argument("b", 1)
_SELF = Argument("the moments", 0)
_FORMAT = 1
_STORED = {"weight": "_weight", "count": "_count", "mean": "mean", "covariance": "covariance"}


class Moments(Result):
    """The weighted moments of rows: the columns of `a`, and then `b` if there is one.

    They are held in float64 whatever the type of the fields, and `+` merges them. Those of no rows change
    nothing, and merging `INVALID` ones gives `INVALID` ones.
    """

    mean: Array
    """`(..., d)`."""
    covariance: Array
    """`(..., d, d)`, the weighted mean of the products about the mean."""
    _weight: Array
    _count: Array
    _resolution: Array
    """Of the coarsest data in them, by which a fit judges rank."""
    _has_target: bool = static(default=False)

    _exact = tuple(_STORED.values())

    @property
    def weight(self) -> Array:
        """The sum of the weights."""
        return _raw_sums(self, part="weight")

    @property
    def count(self) -> Any:
        """The number of rows that have weight: exact as NumPy int64, or a float if it is being traced."""
        bits = (self._bits or {})["_count"]
        return self._count if isinstance(bits, jax.core.Tracer) else _from_bits(bits).astype(np.int64)

    @property
    def ata(self) -> Array:
        """`sum(w outer(a, a))`, `(..., n, n)`."""
        return _raw_sums(self, part="ata")

    @property
    def atb(self) -> Array:
        """`sum(w a b)`, `(..., n)`."""
        return _raw_sums(self._with_target(), part="atb")

    @property
    def btb(self) -> Array:
        """`sum(w b**2)`."""
        return _raw_sums(self._with_target(), part="btb")

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if (self._has_target, self.mean.shape[-1]) != (other._has_target, other.mean.shape[-1]):
            raise ValueError(f"moments of {self._columns()} cannot merge with moments of {other._columns()}")
        return _add(self, other)

    def __radd__(self, other: Any) -> "Moments":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # The start of `sum`.

    def sum(self, axis: int | Sequence[int] | None = None) -> "Moments":
        """Merge along these axes of the batch, or along all."""
        merged, rank = self, len(self.shape)
        for i in sorted(normalize_axis_tuple(range(rank) if axis is None else axis, rank), reverse=True):
            last = len(merged.shape) - 1
            merged = _sum(
                jax.tree.map(lambda x, i=i, last=last: x.__array_namespace__().moveaxis(x, i, last), merged)
            )
        return merged

    def save(self, path: str | os.PathLike) -> None:
        """Write a NumPy `.npz` file. An earlier file at `path` is replaced only once the new one is whole."""
        arrays = {name: _from_bits((self._bits or {})[field]) for name, field in _STORED.items()}
        arrays |= {"resolution": np.asarray(self._resolution, float), "status": np.asarray(self.status)}
        about = {"version": _FORMAT, "dtype": self.mean.dtype.name, "has_target": self._has_target}
        contents: dict[str, Any] = arrays | about
        partial = pathlib.Path(f"{os.fspath(path)}.partial")
        with partial.open("wb") as file:
            np.savez(file, **contents)
        partial.replace(path)

    @staticmethod
    def load(path: str | os.PathLike) -> "Moments":
        """Read what `save` wrote, bit for bit."""
        with open(path, "rb") as file:
            stored = np.lib.npyio.NpzFile(file)
            if (version := stored.get("version")) != _FORMAT:
                raise ValueError(
                    f"{path} has format version {version}, but this jaxfit reads moments of version {_FORMAT}"
                )
            arrays = [stored[name] for name in (*_STORED, "resolution", "status")]
            return _restore(
                np.zeros((), stored["dtype"].item()), *arrays, has_target=bool(stored["has_target"])
            )

    def _columns(self) -> str:
        count = self.mean.shape[-1] - self._has_target
        return f"{count} columns {'and' if self._has_target else 'without'} b"

    def _with_target(self) -> "Moments":
        if not self._has_target:
            raise ValueError("these moments have no target: pass b= when you make them")
        return self

    def _summary(self) -> Summary:
        own = self._opened()
        return Summary(
            own._weight, own._count, own.mean, own.covariance, lax.stop_gradient(own._resolution), own.status
        )


def moments(a: ArrayLike, *, b: ArrayLike | None = None, weights: ArrayLike | None = None) -> Moments:
    """The moments of some rows, which the orthogonal fits and `lstsq` take in place of those rows.

    Args:
        a: `(..., m, n)` points, or rows of a design.
        b: `(..., m)` targets, for `lstsq`.
        weights: `(..., m)`, or a boolean mask.

    >>> first, second = jaxfit.moments([[0, 1], [1, 3]]), jaxfit.moments([[2, 5]])
    >>> print((first + second).count, jaxfit.fit_line(first + second).slope.round(6))
    3 2.0
    """
    return _moments(*as_rows(a, b, weights))


def as_rows(a: Any, b: Any, weights: Any) -> tuple[Array, Array | None, Array | None]:
    """The checked arguments of `moments`."""
    a = as_points(a, name="a")
    return a, None if b is None else as_column("b", b, a.shape[-2]), as_weights(weights, a.shape[-2])


def as_points_or_moments(points: Any, weights: Any, dim: int | None = None) -> tuple[Any, Array | None, int]:
    """The checked first arguments of an orthogonal fit, and their dimension."""
    if not isinstance(points, Moments):
        points = as_points(points, dim)
        return points, as_weights(weights, points.shape[-2]), points.shape[-1]
    if weights is not None:
        raise TypeError("weights cannot go with Moments: pass them to moments() instead")
    if points._has_target or dim not in (None, points.mean.shape[-1]):
        raise ValueError(
            f"the moments are of {points._columns()}, but must be of {dim or 'd'} columns without b"
        )
    return points, None, points.mean.shape[-1]


def source(points: Any, weights: Array | None) -> Table | Summary:
    """Inside a kernel, what `as_points_or_moments` returned."""
    return points._summary() if isinstance(points, Moments) else Table(points, weights)


def joined(_: None, row: tuple[Array, Array | None]) -> Array:
    """A row of `a`, and then `b` if there is one."""
    return jnp.hstack([x.astype(float) for x in row if x is not None])


def from_sums(found: Summed, eps: Any, has_target: bool) -> Moments:
    """The `Moments` of one set."""
    own = found.centred()
    covariance = symmetric(own.covariance * own.scale * own.scale[:, None])
    finite = jnp.isfinite(diagonal(covariance).sum() + own.weight)
    weight, count, covariance = (jnp.where(finite, x, 0) for x in (own.weight, own.rows, covariance))
    return Moments(
        status=flag(own.status, ~finite, Status.INVALID),
        mean=own.mean,
        covariance=covariance,
        _weight=weight,
        _count=count,
        _resolution=jnp.where(count > 0, eps, 0),
        _has_target=has_target,
    )


def merged(a: Summed, b: Summed) -> Summed:
    """The sums of two sets together, about their joint mean. Nothing cancels, however far apart they lie."""
    a, b = jax.tree.map(lambda x, y: jnp.where(a.sums.weight >= b.sums.weight, x, y), (a, b), (b, a))
    pull = a.sums.first + b.sums.first + b.sums.weight * (b.origin - a.origin)
    origin = lax.stop_gradient(a.origin + pull * divide(1, a.sums.weight + b.sums.weight))
    return Summed(jax.tree.map(jnp.add, _moved(a, origin), _moved(b, origin)), origin)


def _moved(found: Summed, origin: Array) -> Sums:
    """The same sums about another origin."""
    (weight, rows, first, second), step = found.sums, found.origin - origin
    moved = first + weight * step
    return Sums(weight, rows, moved, symmetric(second + jnp.outer(moved, step) + jnp.outer(step, first)))


def _from_bits(bits: Array) -> np.ndarray:
    return np.ascontiguousarray(bits).view(np.float64)[..., 0]


def _vary(found: Summed, a: Array, b: Array | None, weights: Array | None) -> Summed:
    def pair(found: Summed, row: Array) -> tuple[Array, Array]:
        return (jnp.append(1, (row if found.scale is None else row / found.scale) - found.origin),) * 2

    own = per_fit(Summed.centred, a.ndim - 2, found)
    means = Table((a, b), weights, row=joined).mean_outer(pair, found, own.weight, own.status)
    weight, rows, first, second = found.sums
    sums = means * expand(jnp.where(own.weight > 0, weight, 0), means)
    return found._replace(
        sums=Sums(
            known(weight, sums[..., 0, 0]),
            rows,
            known(first, sums[..., 0, 1:]),
            known(second, sums[..., 1:, 1:]),
        )
    )


def _moments_of(found: Summed, a: Array, b: Array | None, _: Array | None) -> Moments:
    return per_fit(lambda found: from_sums(found, resolution(a), b is not None), a.ndim - 2, found)


def _merge(first: Moments, second: Moments) -> Moments:
    def one(a: Summary, b: Summary) -> Moments:
        found = merged(Summed(a.sums(), a.mean), Summed(b.sums(), b.mean))
        return from_sums(found, jnp.maximum(a.resolution, b.resolution), first._has_target)

    return per_fit(one, len(first.shape), first._summary(), second._summary())


def _merge_last_axis(pieces: Moments) -> Moments:
    own, rank = pieces._summary(), len(pieces.shape) - 1
    total, weight = sum_rows(lambda _, w, mean: (w * mean, w), rank, None, own.weight, own.mean)
    origin = lax.stop_gradient(divide(total, weight[..., None]))
    sums = sum_rows(lambda origin, piece: _moved(piece, origin), rank, origin, Summed(own.sums(), own.mean))
    eps = across_devices(lax.pmax, own.resolution.max(-1, initial=0))
    return per_fit(
        lambda found, eps: from_sums(found, eps, pieces._has_target), rank, Summed(sums, origin), eps
    )


def _raw(moments: Moments, part: str) -> Array:
    own, n = moments._summary(), moments.mean.shape[-1] - moments._has_target
    products = own.weight[..., None, None] * (own.covariance + own.mean[..., None] * own.mean[..., None, :])
    out = {
        "weight": own.weight,
        "ata": products[..., :n, :n],
        "atb": products[..., :n, -1],
        "btb": products[..., -1, -1],
    }[part]
    blank = lax.stop_gradient(moments.mean[..., 0])  # NaN, unless it was filled.
    return jnp.where(expand(own.status == Status.INVALID.value, out), expand(blank, out), out)


def _restored(
    _: Array,
    weight: Array,
    count: Array,
    mean: Array,
    covariance: Array,
    eps: Array,
    status: Array,
    has_target: bool,
) -> Moments:
    return Moments(
        status=status,
        mean=mean,
        covariance=covariance,
        _weight=weight,
        _count=count,
        _resolution=eps,
        _has_target=has_target,
    )


_moments = staged(
    lambda a, b, weights: summed(Table((a, b), weights, row=joined)), _vary, _moments_of, A, B, WEIGHTS
)
_add = Kernel(_merge, (_SELF, _SELF))
_sum = Kernel(_merge_last_axis, (Argument("the moments", 1, of_results=True),))
_raw_sums = Kernel(_raw, (_SELF,))
_restore = Kernel(
    _restored,
    (
        Argument("dtype", 0),
        *(Argument("a stored array", rank, False, rows=False) for rank in (0, 0, 1, 2, 0, 0)),
    ),
)
