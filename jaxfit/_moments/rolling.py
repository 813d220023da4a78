"""The moments of every window of consecutive rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._interface.inputs import as_count, resolution
from jaxfit._kernel import WEIGHTS, Kernel
from jaxfit._moments.centre import Summed
from jaxfit._moments.gram import Sums
from jaxfit._moments.moments import A, B, Moments, as_rows, from_sums, joined, merged
from jaxfit._moments.table import cleaned
from jaxfit._numerics.batches import in_parts_on_cpu
from jaxfit._numerics.derivatives import known
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.rules import Function

_RUN = 64  # So many merges at most are done in sequence.
_AT_ONCE = 2**18  # Numbers of running sums that a CPU keeps in its cache.


def rolling_moments(
    a: ArrayLike, *, b: ArrayLike | None = None, weights: ArrayLike | None = None, window: int
) -> Moments:
    """The moments `(..., m)` of each window of rows, at a cost that does not grow with the window.

    Entry `i` covers rows `i - window + 1` to `i`. The first `window - 1` entries are `EMPTY`. Nothing is
    ever subtracted, so a row leaves no trace in the windows that do not hold it.

    Args:
        a: `(..., m, n)` points, or rows of a design.
        b: `(..., m)` targets, for `lstsq`.
        weights: `(..., m)`, or a boolean mask.
        window: the number of rows in a window.

    >>> windows = jaxfit.rolling_moments([[0], [1], [2], [3]], b=[0, 1, 4, 9], window=2)
    >>> print(jaxfit.lstsq(windows, intercept=True).coef[:, 0].round(6))
    [nan  1.  3.  5.]
    """
    a, b, weights = as_rows(a, b, weights)
    return _rolling(a, b, weights, window=min(as_count("window", window, 1), a.shape[-2] + 1))


def _rolling_moments(a: Array, b: Array | None, weights: Array | None, window: int) -> Moments:
    # In blocks of one window's length, each window is a suffix of one block and a prefix of the next.
    rank, length = a.ndim - 2, a.shape[-2]
    count = -(-length // window)

    def blocks(x: Array, before: int) -> Array:
        ends = [(0, 0)] * x.ndim
        ends[rank] = before, count * window - length - before
        padded = lax.pad(x, np.zeros((), x.dtype), [(*pair, 0) for pair in ends])
        return padded.reshape(*x.shape[:rank], count, window, *x.shape[rank + 1 :])

    def of_window(place: Array, suffix: Summed, prefix: Summed) -> Moments:
        found = jax.tree.map(lambda x: jnp.where(place >= window, x, 0), merged(suffix, prefix))
        return from_sums(found, resolution(a), b is not None)

    def of_blocks(*args: Any) -> Moments:
        earlier, later, place = jax.tree.map(lambda x: jnp.moveaxis(x, rank + 1, 0), args)
        # The earlier block opens with the later one's first window, and so ends on the later one's first row.
        counts = np.arange(window).reshape(-1, *(1,) * (rank + 1)) < window - 1
        earlier = earlier[0], counts if weights is None else jnp.where(counts, earlier[1], 0)
        suffixes = _running(_one_row, earlier, rank + 1, reverse=True)
        prefixes = _running(_one_row, later, rank + 1, reverse=False)
        found = per_fit(of_window, rank + 2, place, suffixes, prefixes)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, rank + 1), found)._closed(dtype)

    rows = (a, b), weights
    dtype = np.float64 if any(x.dtype == np.float64 for x in jax.tree.leaves((a, b))) else np.float32
    place = blocks(jnp.arange(1, length + 1).reshape(*(1,) * rank, length), 0)
    earlier, later = (jax.tree.map(functools.partial(blocks, before=n), rows) for n in (window - 1, 0))
    parts = a.size * (a.shape[-1] + 4) // _AT_ONCE
    out = in_parts_on_cpu(of_blocks, (earlier, later, place), rank + 1, parts)
    return jax.tree.map(
        lambda x: lax.slice_in_dim(lax.collapse(x, rank, rank + 2), 0, length, axis=rank), out
    )


def _one_row(row: tuple[Any, Array | None]) -> Summed:
    x, w, count = cleaned(joined(None, row[0]), row[1])
    offset = known(0, x)
    return Summed(Sums(w, count, w * offset, w * jnp.outer(offset, offset)), lax.stop_gradient(x))


def _running(sums: Function, pieces: Any, rank: int, reverse: bool) -> Summed:
    """The merge of `sums(piece)` from one end of the leading axis up to each piece."""
    length = len(jax.tree.leaves(pieces)[0])
    if length <= _RUN:

        def step(total: Summed, piece: Any) -> tuple[Summed, Summed]:
            return (per_fit(lambda total, piece: merged(total, sums(piece)), rank, total, piece),) * 2

        shapes = jax.eval_shape(functools.partial(per_fit, sums, rank + 1), pieces)
        nothing = jax.tree.map(lambda x: jnp.zeros(x.shape[1:]), shapes)
        return lax.scan(step, nothing, pieces, reverse=reverse)[1]

    def pad(x: Array, before: int, after: int) -> Array:
        return lax.pad(x, np.zeros((), x.dtype), [(before, after, 0)] + [(0, 0, 0)] * (x.ndim - 1))

    # Merge within short runs, then merge the runs. Padding has no weight, or comes after the last row.
    runs = -(-length // _RUN)
    size = -(-length // runs)
    split = jax.tree.map(
        lambda x: pad(x, 0, runs * size - length).reshape(runs, size, *x.shape[1:]).swapaxes(0, 1), pieces
    )
    within = _running(sums, split, rank + 1, reverse)
    others = jax.tree.map(lambda x: pad(x[0], -1, 1) if reverse else pad(x[-1], 1, -1), within)
    before = jax.tree.map(lambda x: x[None], _running(lambda found: found, others, rank, reverse))
    return jax.tree.map(
        lambda x: lax.collapse(x.swapaxes(0, 1), 0, 2)[:length], per_fit(merged, rank + 2, before, within)
    )


_rolling = Kernel(_rolling_moments, tuple(x._replace(rows=False) for x in (A, B, WEIGHTS)))
