"""Fits from running sums."""

from functools import partial

import jax
import numpy as np

import jaxfit
from benchmarks.harness import CHECKED, Case, Entry, Race, installed
from benchmarks.regression import exact, system

ROWS = 2**20


def frame(a, b, **more):
    import polars

    return polars.DataFrame({"x0": a[:, 0], "x1": a[:, 1], "x2": a[:, 2], "y": b, **more})


def rolling(window, compiled):
    host = system((ROWS, 3))
    a, b = jax.device_put(host)

    def fit(a, b):
        return jaxfit.lstsq(jaxfit.rolling_moments(a, b=b, window=window)).coef

    run, checked, peers = jax.jit(fit) if compiled else fit, slice(window - 1, window - 1 + CHECKED), []
    if installed("polars_ds"):
        import polars_ds

        table = frame(*host)
        query = polars_ds.rolling_lin_reg("x0", "x1", "x2", target="y", window_size=window)
        peers.append(
            Entry(
                "polars-ds",
                lambda: table.select(query),
                lambda out: out.to_series().struct[0][checked].to_list(),
            )
        )
    index = np.arange(CHECKED)[:, None] + np.arange(window)
    return Race(
        (a, b),
        Entry("jaxfit", lambda: run(a, b), lambda out: out[checked]),
        peers,
        exact(*(x[index] for x in host)),
        compiled=fit,
    )


def grouped(count):
    host, groups = system((ROWS, 3)), np.random.default_rng(0).integers(count, size=ROWS, dtype=np.int32)
    data, peers = jax.device_put((*host, groups)), []

    def fit(a, b, groups):
        return jaxfit.lstsq(jaxfit.grouped_moments(a, b=b, groups=groups, num_groups=count)).coef

    if installed("polars_ds"):
        import polars_ds

        table = frame(*host, group=groups)
        query = polars_ds.lin_reg("x0", "x1", "x2", target="y").alias("coef")
        peers.append(
            Entry(
                "polars-ds",
                lambda: table.group_by("group").agg(query),
                lambda out: np.reshape(out.sort("group")["coef"][:CHECKED].to_list(), (-1, 3)),
            )
        )
    expected = exact(*([x[groups == i] for i in range(CHECKED)] for x in host))
    return Race(data, Entry("jaxfit", lambda: fit(*data)), peers, expected, compiled=fit)


def streamed(chunks):
    """The same few generated chunks come round in turn, so that making them is not what is timed."""
    host = system((8 * ROWS, 3))
    whole = jax.device_put(host)
    pieces = [jax.device_put(piece) for piece in zip(*(np.split(x, 8) for x in host))]

    def stream():
        return jaxfit.lstsq(sum(jaxfit.moments(a, b=b) for a, b in pieces * (chunks // 8))).coef

    single = Entry("one call, for each row", lambda: jaxfit.lstsq(*whole).coef, fraction=8 / chunks)
    return Race(whole, Entry("jaxfit", stream), [single], exact([host[0]], [host[1]])[0])


def cases():
    for window in 64, 5000:
        yield Case(f"rolling lstsq {ROWS} x 3, window {window}, jit", partial(rolling, window, True), 4)
    yield Case(f"rolling lstsq {ROWS} x 3, window 64", partial(rolling, 64, False), 4)
    yield Case(f"grouped lstsq {ROWS} x 3, 16384 groups", partial(grouped, 16384), 3)
    yield Case("streamed lstsq 1073741824 x 3", partial(streamed, 1024), round(1 / 1.5, 2))
