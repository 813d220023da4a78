"""Time cases drawn from a seed, which nobody has tuned, and rank them from the worst."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks import by_hand, geometry, nonlinear, regression
from benchmarks.harness import CHECKED, COLUMNS, Case, Entry, Race, measure, random


class Kind(NamedTuple):
    sample: Callable
    """The data for `(count, rows, columns)`."""
    fit: Callable
    """Takes the data, then weights."""
    answer: Callable
    peers: dict
    """Functions of one set and its weights, whose second output is the answer. The first is the reference."""
    columns: tuple = (2, 2)
    cost: int = 1
    """How many times smaller its data is made, for slow peers."""
    converged: dict | None = None
    """The options that make the reference exact."""


def cloud(*shape):
    return geometry.points_and_weights(shape, weighted=False)


def by_eigh(points, w):
    out = geometry.by_eigh(points, w)
    return out, out[0][0]


def by_formula(points, w):
    out = geometry.formula(points, w)
    return out, out[0]


def linear(design=lambda a: a):
    def peer(solver, x, b, w):
        a, root = design(x), 1 if w is None else jnp.sqrt(w)
        return None, solver((a.T * root).T, b * root)

    return {name: partial(peer, solver) for name, solver in regression.solvers("auto").items()}


def series(count, rows, _):
    x = np.float32(np.random.default_rng(0).uniform(0, 3, (count, rows)))
    return x, decay([3, 1, 1], x) + 0.05 * random(count, rows)


def decay(p, x):
    return p[0] * jnp.exp(-p[1] * x) + p[2]


START, BASIS = np.float32([2.5, 1.2, 0.8]), (jnp.ones_like, jnp.sqrt, jnp.square)


def by_marquardt(x, y, w, steps=5):
    return by_hand.marquardt(lambda p: decay(p, x) - y, jnp.asarray(START, x.dtype), w, steps)


def shape(name, order, cost, peer=None):
    fit, peer = getattr(jaxfit, f"fit_{name}"), peer or getattr(by_hand, name)
    return Kind(
        lambda *size: (nonlinear.on_shape(name, *size),),
        fit,
        mse,
        {"JAX by hand": peer},
        order,
        cost,
        {"steps": 40},
    )


def mse(fit):
    return fit.mse


def coef(fit):
    return fit.coef


def least_variance(fit):
    return fit.variances[..., -1]


DESCEND = partial(jaxfit.descend_line, steps=30)
EIGH = {"JAX eigh": by_eigh}
KINDS = {
    "line": Kind(cloud, jaxfit.fit_line, mse, EIGH | {"jnp formula": by_formula}),
    "descent": Kind(
        cloud,
        DESCEND,
        mse,
        EIGH | {"optax on the points": by_hand.descent},
        cost=4,
    ),
    "plane": Kind(cloud, jaxfit.fit_plane, mse, EIGH, (3, 6)),
    "subspace": Kind(cloud, partial(jaxfit.fit_subspace, dim=1), least_variance, EIGH, (3, 200)),
    "lstsq": Kind(lambda *size: regression.system(size), jaxfit.lstsq, coef, linear(), (1, 200)),
    "polynomial": Kind(
        series,
        partial(jaxfit.fit_polynomial, degree=3),
        coef,
        linear(lambda x: jnp.vander(x, 4, True)),
        cost=2,
    ),
    "basis": Kind(
        series,
        partial(jaxfit.fit_basis, basis=BASIS),
        coef,
        linear(lambda x: jnp.stack([f(x) for f in BASIS], -1)),
        cost=2,
    ),
    "curve": Kind(
        series,
        partial(jaxfit.fit_curve, decay, start=START),
        mse,
        {"JAX by hand": by_marquardt},
        cost=4,
        converged={"steps": 40},
    ),
    "circle": shape("circle", (2, 2), 4, by_hand.sphere),
    "sphere": shape("sphere", (3, 6), 4),
    "ellipse": shape("ellipse", (2, 2), 16),
    "cylinder": shape("cylinder", (3, 3), 32)._replace(converged={"steps": 40, "more": 9}),
    "york": Kind(
        lambda *size: nonlinear.with_errors(*size[:2]),
        lambda p, s, w: jaxfit.fit_york(p, w, sigma=s),
        lambda fit: fit.slope,
        {"JAX by hand": lambda *xs, **k: by_hand.york(*xs, **k)[::-1]},
        cost=4,
        converged={"steps": 40},
    ),
    "align": Kind(
        lambda *size: (x := random(*size), nonlinear.noisy(x)),
        jaxfit.align,
        mse,
        {"JAX by hand": by_hand.align},
        (2, 8),
        2,
    ),
}


def race(kind, size, dtype, weighting, call):
    count, rows, _ = size
    host, weights = [np.array(x, dtype) for x in kind.sample(*size)], None
    if weighting != "unweighted":
        weights = (
            np.random.default_rng(1).uniform(0.5, 2, (count, rows)).astype(np.result_type(dtype, np.float32))
        )
    if (
        weighting == "padded"
    ):  # Sets of many lengths, and after those that are checked, one in 100 with one row.
        weights *= np.arange(rows) < np.random.default_rng(2).integers(rows - rows // 4, rows + 1, (count, 1))
        weights[CHECKED::100, 1:] = 0
    host = [*host, weights]
    data = jax.device_put(host)

    def as_called(fn, pick):
        return jax.jit(jax.grad(lambda x, *xs: jnp.nansum(pick(fn(x, *xs)) ** 2))) if call == "grad" else fn

    def over_sets(peer, **options):
        def widened(*xs):
            return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, np.float32)), xs)

        return as_called(jax.vmap(lambda *xs: peer(*widened(*xs), **options)), nonlinear.second)

    def first_sets(out):
        return np.asarray(out[:CHECKED], float)

    with jax.enable_x64(True):
        exact = jax.jit(over_sets(next(iter(kind.peers.values())), **kind.converged or {}))(
            *jax.tree.map(first_sets, host)
        )
        expected = first_sets(exact if call == "grad" else exact[1])
    fit = as_called(jax.jit(jax.vmap(kind.fit)) if call == "vmap" else kind.fit, kind.answer)
    args = host if call == "NumPy" else data
    ours, theirs = ((lambda out: out,) * 2) if call == "grad" else (kind.answer, nonlinear.second)
    peers = [
        Entry(
            name,
            partial(jax.jit(over_sets(peer)), *args),
            theirs,
            is_peer=(name, kind.fit) != ("JAX eigh", DESCEND),
        )
        for name, peer in kind.peers.items()
    ]
    tolerance = 1e-2 if call == "grad" and dtype == jnp.bfloat16 else 1e-4
    return Race(
        [x for x in data if x is not None],
        Entry("jaxfit", lambda: fit(*args), ours),
        peers,
        expected,
        tolerance,
    )


def draw(rng, name, numbers):
    """Sizes are uniform in their logarithms."""

    def between(low, high):
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    kind = KINDS[name]
    columns, numbers = between(*kind.columns), numbers // kind.cost
    fewest = 4 * columns + 4 if kind.converged or "JAX QR" in kind.peers else columns + 1
    rows = between(fewest, max(fewest, min(10**6, numbers // columns) if rng.random() < 0.4 else 300))
    most = min(10**6, max(1, numbers // (rows * columns)))
    size = between(1 if rng.random() < 0.25 else max(1, most // 4), most) | 1, rows, columns
    dtype = np.dtype((np.float32, np.float32, jnp.bfloat16, np.float64)[rng.integers(4)])
    weighting = rng.choice(["unweighted", "weighted", "padded"])
    call = rng.choice(["plain", "vmap", "grad", "NumPy"])
    title = f"{name} {' x '.join(map(str, size))}, {dtype}, {weighting}, {call}"
    return Case(title, partial(race, kind, size, dtype, weighting, call)), dtype


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="run the cases whose names match this expression"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3, help="how many cases to draw for each fit")
    parser.add_argument("--numbers", type=int, default=2**22, help="the most numbers in one array")
    options = parser.parse_args()
    rng, table = np.random.default_rng(options.seed), []
    for case, dtype in [draw(rng, name, options.numbers) for _ in range(options.rounds) for name in KINDS]:
        if re.search(options.pattern, case.name):
            with jax.enable_x64(dtype == np.float64):
                table.append(dict(zip(COLUMNS, measure(case, 0.15))))
            jax.clear_caches()
    shown = "case", "jaxfit", "fastest peer", "ratio", "ns a byte", "compile, s"
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, seed {options.seed}\n")
    print("|", " | ".join(shown), "|\n|" + " --- |" * len(shown))
    for row in sorted(table, key=lambda row: float(row["ratio"])):
        print("|", " | ".join(row[name] for name in shown), "|")
