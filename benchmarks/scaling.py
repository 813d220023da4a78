"""How time and scratch memory grow with ten times the data: `python -m benchmarks.scaling`."""

import time
from functools import partial

import jax

import jaxfit
from benchmarks.kinds import KINDS

SIZES = {
    "line": (2**15, 256, 2),
    "lstsq": (2**14, 128, 4),
    "curve": (2**13, 50, 2),
    "circle": (20_001, 50, 2),
}
FITS = {name: (KINDS[name].fit, KINDS[name].sample, size) for name, size in SIZES.items()}
FITS["ransac"] = (
    partial(jaxfit.ransac, jaxfit.fit_line, key=jax.random.key(0), threshold=2),
    KINDS["line"].sample,
    (4001, 100, 2),
)


def cost(fit, data):
    data = jax.device_put(data)
    compiled, times = jax.jit(fit).lower(*data).compile(), []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(compiled(*data))
        times.append(time.perf_counter() - start)
    return min(times), compiled.memory_analysis().temp_size_in_bytes


print("| fit | ten times the sets: time, scratch | ten times the rows: time, scratch |\n| --- | --- | --- |")
for name, (fit, sample, (count, rows, columns)) in FITS.items():
    base, *grown = (cost(fit, sample(count * i, rows * j, columns)) for i, j in ((1, 1), (10, 1), (1, 10)))
    cells = (f"{seconds / base[0]:.1f}, {scratch / base[1]:.1f}" for seconds, scratch in grown)
    print(f"| {name} {count} x {rows} |", " | ".join(cells), "|", flush=True)
