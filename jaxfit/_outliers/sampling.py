"""The search for the best of many fits to a few random rows each."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._numerics.batches import batch_shape, select, vectorized
from jaxfit._numerics.queues import iterate
from jaxfit._numerics.rules import Function
from jaxfit._outliers.wrapped import Wrapped

_AT_ONCE, _MOST_ROWS = 16, 2**21  # Trials in a round, unless they would read more rows of a set than this.


class Best(NamedTuple):
    errors: Array
    """Of the rows from the best hypothesis. NaN if there is none."""
    score: Array
    trials: Array
    needed: Array


def search(
    hypothesis: Wrapped, size: int, seed: Array, most: int, measure: Function, needed: Function, shared: Any
) -> Best:
    """Try samples of `size` rows, a round at a time, so that memory does not grow with their number.

    `measure(fits, hypothesis, shared)` gives the rows' errors, and a score that is to be small. The search
    ends after the `most` trials, or after `needed(errors, hypothesis, shared)` for the best so far.
    """
    length = hypothesis.length
    at_once = min(max(_MOST_ROWS // max(length, 1), 1), _AT_ONCE, most)
    draw = functools.partial(_samples, trials=at_once, size=size, length=length)

    def one_round(best: Best, data: tuple) -> Best:
        (hypothesis, seed, shared), rank = data, best.score.ndim
        index = vectorized(draw, rank)(
            seed, best.trials, None if hypothesis.weights is None else hypothesis.present()
        )
        errors, scores = measure(hypothesis.on_rows(jnp.moveaxis(index, rank, 0)).run(), hypothesis, shared)
        counts = (jnp.arange(at_once).reshape(-1, *[1] * rank) < most - best.trials) & ~jnp.isnan(scores)
        scores = jnp.where(counts, scores.astype(float), jnp.inf)
        winner = jnp.take_along_axis(errors, scores.argmin(0)[None, ..., None], 0)[0]
        errors, score = select(scores.min(0) < best.score, (winner, scores.min(0)), best[:2])
        new = Best(
            errors,
            score,
            jnp.minimum(best.trials + at_once, most),
            jnp.minimum(needed(errors, hypothesis, shared), most),
        )
        return select(best.trials < best.needed, new, best)

    data = hypothesis, seed, shared
    batch = batch_shape(data, hypothesis.rank)
    start = Best(
        errors=jnp.full((*batch, length), jnp.nan, hypothesis.dtype),
        score=jnp.full(batch, jnp.inf, float),
        trials=jnp.zeros(batch, jnp.int32),
        needed=jnp.broadcast_to(hypothesis.present().any(-1), batch).astype(float),
    )
    if length == 0:
        return start
    return iterate(one_round, lambda best: best.trials < best.needed, start, data, length * at_once // 8)


def trials_for(good: Array, count: Array, size: int, risk: Any) -> Array:
    """How many samples it takes for the `risk` that none holds only `good` rows, of so many in all."""
    drawn = jnp.arange(size)
    clean = (jnp.maximum(good[..., None] - drawn, 0) / jnp.maximum(count[..., None] - drawn, 1)).prod(-1)
    return jnp.where(count <= size, 1, jnp.where(clean > 0, jnp.log(risk) / jnp.log1p(-clean), jnp.inf))


def _samples(seed: Array, start: Array, present: Array | None, trials: int, size: int, length: int) -> Array:
    """For one set, samples of distinct rows that are present, by Floyd's method. Padding changes none."""
    count = length if present is None else present.sum()
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), start)
    places = jnp.arange(size)
    tops = count - size + places
    picks = (jax.random.uniform(key, (trials, size)) * (tops + 1)).astype(int)

    def distinct(j: Array, picks: Array) -> Array:
        repeats = ((picks == picks[:, j, None]) & (places < j)).any(-1, keepdims=True)
        return jnp.where(repeats & (places == j), tops, picks)

    picks = jnp.maximum(lax.fori_loop(1, size, distinct, picks, unroll=size < 8), 0)
    return picks if present is None else jnp.searchsorted(jnp.cumsum(present), picks, side="right")
