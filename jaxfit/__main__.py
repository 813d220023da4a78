"""A demonstration: `python -m jaxfit`."""

import timeit

import jax
import numpy as np

import jaxfit

# K. Pearson, "On lines and planes of closest fit to systems of points in space", 1901.
_PEARSON = [
    [0.0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4],
    [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5],
]


def main() -> None:
    """Fit Pearson's points in closed form and by descent, then time a large batch."""
    points = np.transpose(_PEARSON)
    line, descent = jaxfit.fit_line(points), jaxfit.descend_line(points)
    print("Pearson's ten points of 1901")
    print(f"  line     x cos({line.theta:.6f}) + y sin({line.theta:.6f}) = {line.r:.6f}")
    print(f"           y = {line.slope:.6f} x + {line.intercept:.6f}")
    print(f"  D1 - R   {line.mse:.8f}")
    print(f"  descent  {descent.mse:.8f}, a gap of {descent.gap:.1e} after {len(descent.history)} steps")

    count, length = 2**18, 16
    batch = jax.device_put(np.random.default_rng(0).standard_normal((count, length, 2), np.float32))
    found = int(jaxfit.fit_line(batch).ok.sum())
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(jaxfit.fit_line(batch)), number=1, repeat=10))
    print(f"{count:,} random sets of {length} points on {batch.device.device_kind}")
    print(f"  {found:,} OK in {seconds * 1e3:.2f} ms: {count / seconds:,.0f} fits per second")


if __name__ == "__main__":
    main()
