"""The moments of groups of rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._interface.inputs import as_column, as_count, resolution
from jaxfit._kernel import WEIGHTS, Argument, Kernel
from jaxfit._moments.centre import Summed
from jaxfit._moments.gram import Sums
from jaxfit._moments.moments import A, B, Moments, as_rows, from_sums, joined
from jaxfit._moments.table import cleaned
from jaxfit._numerics.batches import in_chunks, vectorized
from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.devices import across_devices
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.rules import Function


def grouped_moments(
    a: ArrayLike,
    *,
    b: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike,
    num_groups: int,
) -> Moments:
    """The moments `(..., num_groups)` of each group of rows. Groups may be unsorted, empty or of any size.

    Args:
        a: `(..., m, n)` points, or rows of a design.
        b: `(..., m)` targets, for `lstsq`.
        weights: `(..., m)`, or a boolean mask.
        groups: `(..., m)` integers below `num_groups`. A negative one drops its row. One that is too large
            raises an error or, in a JAX array, makes all groups `INVALID`.
        num_groups: how many groups there are.

    >>> each = jaxfit.grouped_moments([[1], [5], [3]], groups=[0, 1, 0], num_groups=2)
    >>> print(each.count, each.mean[:, 0])
    [2 1] [2. 5.]
    """
    a, b, weights = as_rows(a, b, weights)
    num_groups = as_count("num_groups", num_groups, 1, 2**31 - 1)
    ids: Any = groups if isinstance(groups, jax.Array) else np.asarray(groups)
    if ids.dtype.kind not in "iu":
        raise TypeError(
            f"groups has dtype {ids.dtype}, but must hold integers: see np.unique(return_inverse=True)"
        )
    if isinstance(ids, np.ndarray):
        if ids.max(initial=0) >= num_groups:
            raise ValueError(f"groups holds {ids.max()}, but must be below num_groups, which is {num_groups}")
        ids = np.maximum(ids.astype(np.int64), -1).astype(np.int32)
    return _grouped(a, b, weights, as_column("groups", ids, a.shape[-2]), count=num_groups)


def _grouped_moments(a: Array, b: Array | None, weights: Array | None, groups: Array, count: int) -> Moments:
    rank, width = a.ndim - 2, a.shape[-1] + (b is not None)
    upper = np.triu_indices(width)
    groups = groups.astype(int)
    stray = across_devices(lax.psum, (groups >= count).sum(-1, keepdims=True)) > 0

    def total(terms: Function, origins: Array, length: int) -> Array:
        """For each group, the sum of `terms(row - origin, weight, count)`, a vector of this length."""

        def of_chunk(origins: Array, data: Any, weights: Array | None, groups: Array) -> Array:
            ids = jnp.where(groups < 0, count, groups)
            own = vectorized(lambda origins, ids: origins[0].at[ids].get(mode="clip"), rank)(origins, ids)
            rows = per_fit(
                lambda origin, data, w: terms(origin, *cleaned(joined(None, data), w)),
                rank + 1,
                own,
                data,
                weights,
            )
            return vectorized(lambda rows, ids: jax.ops.segment_sum(rows, ids, count), rank)(rows, ids)

        args = jnp.expand_dims(origins, rank), (a, b), weights, groups
        # Each chunk adds a whole table of sums, so it should have more rows than that.
        return across_devices(lax.psum, in_chunks(of_chunk, args, rank, length, least=count))

    def products(origin: Array, row: Array, w: Array, rows: Array) -> Array:
        x = row - origin
        return jnp.hstack([w, rows, w * x, *(w * x[i] * x[i:] for i in range(width))])

    first = total(
        lambda _, row, w, __: jnp.append(w * row, w), jnp.zeros((1,) * (rank + 1) + (width,)), width + 1
    )
    origins = lax.stop_gradient(divide(first[..., :-1], first[..., -1:]))
    sums = total(products, origins, 2 + width + len(upper[0]))
    place = np.zeros((width, width), int)
    place[upper] = place.T[upper] = 2 + width + np.arange(len(upper[0]))
    found = Sums(
        sums[..., 0], jnp.where(stray, -jnp.inf, sums[..., 1]), sums[..., 2 : 2 + width], sums[..., place]
    )
    return per_fit(
        lambda found: from_sums(found, resolution(a), b is not None), rank + 1, Summed(found, origins)
    )


_grouped = Kernel(_grouped_moments, (A, B, WEIGHTS, Argument("groups", 1, is_data=False)))
