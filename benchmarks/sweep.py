"""Time cases drawn from a seed, which nobody has tuned, and rank them from the worst."""

import argparse
import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import nonlinear
from benchmarks.harness import CHECKED, COLUMNS, Case, Entry, Race, measure
from benchmarks.kinds import DESCEND, KINDS


def race(kind, size, dtype, weighting, call):
    count, rows, columns = size
    host, weights = [np.array(x, dtype) for x in kind.sample(*size)], None
    if weighting != "unweighted":
        weights = np.random.default_rng(1).uniform(0.5, 2, (count, rows))
        weights = weights.astype(np.result_type(dtype, np.float32))
    if weighting == "padded":
        # Sets of many lengths, and after those that are checked, one in 100 with one row.
        # No window or group is left empty, and no set so short that its least variance is only rounding.
        shortest = max(rows - min(rows // 4, 8 if kind.rows else rows), columns + 1)
        weights *= np.arange(rows) < np.random.default_rng(2).integers(shortest, rows + 1, (count, 1))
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
    fewest = max(kind.rows, 4 * columns + 4 if kind.converged or "JAX QR" in kind.peers else columns + 1)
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
            print(case.name, table[-1]["ratio"], file=sys.stderr)
    shown = "case", "jaxfit", "fastest peer", "ratio", "ns a byte", "compile, s"
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, seed {options.seed}\n")
    print("|", " | ".join(shown), "|\n|" + " --- |" * len(shown))
    for row in sorted(table, key=lambda row: float(row["ratio"])):
        print("|", " | ".join(row[name] for name in shown), "|")
