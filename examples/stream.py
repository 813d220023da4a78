"""Fit a plane to a memory-mapped array of any length, in constant memory.

    python examples/stream.py [points.npy]

The file holds an array `(n, 3)`. Without one, points near the plane z = x / 2 + 100 are generated.
"""

import pathlib
import sys
import tempfile

import jax
import numpy as np

import jaxfit

CHUNK = 2**18


def generate(path, chunks=16):
    rng = np.random.default_rng(0)
    points = np.lib.format.open_memmap(path, "w+", np.float32, (chunks * CHUNK, 3))
    for chunk in points.reshape(chunks, CHUNK, 3):
        chunk[:] = rng.standard_normal((CHUNK, 3)) @ [[10, 0, 5], [0, 10, 0], [0, 0, 0.01]] + [0, 0, 100]


def stream(path):
    length = len(np.load(path, mmap_mode="r"))
    total = jaxfit.moments(np.load(path, mmap_mode="r")[:0])
    for start in range(0, length, CHUNK):
        # A fresh map for each chunk lets go of the pages read so far. Waiting keeps chunks from queueing up.
        total = jax.block_until_ready(
            total + jaxfit.moments(np.load(path, mmap_mode="r")[start : start + CHUNK])
        )
        done = min(start + CHUNK, length) / length
        print(f"\r[{'#' * round(40 * done):40}] {done:4.0%}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    return total


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = sys.argv[1] if len(sys.argv) > 1 else pathlib.Path(folder) / "points.npy"
        if len(sys.argv) == 1:
            print("No file was given, so these points are generated.")
            generate(path)
        total = stream(path)
    plane = jaxfit.fit_plane(total)
    print(f"{total.count} points: normal {plane.normal}, offset {plane.offset:.4f}, rms {plane.mse**0.5:.5f}")
