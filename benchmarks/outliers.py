"""`robust` and `ransac`. Errors are against the fit to the true inliers, so they show each peer's quality."""

import os
from functools import partial

import jax
import numpy as np

import jaxfit
from benchmarks.harness import CHECKED, Case, Entry, Race, installed, looped, on_gpu, random

KEY = jax.random.key(0)


def cluttered(count, length):
    """Lines with 1% of noise, and 30% of clutter after them."""
    x, good = random(count, length), int(0.7 * length)
    points = np.stack(
        [x, (1 + 0.3 * random(count, 1, seed=1)) * x + 0.01 * random(count, length, seed=2)], -1
    )
    points[:, good:] = 2 * random(count, length - good, 2, seed=3)
    return points, points[:CHECKED, :good]


def lines(how, count, length):
    host, inliers = cluttered(count, length)
    points, peers = jax.device_put(host), []
    run = jaxfit.robust if how == "robust" else partial(jaxfit.ransac, key=KEY, threshold=0.03)
    if installed("cv2"):
        import cv2

        def slope(points):
            x, y, *_ = cv2.fitLine(points, cv2.DIST_WELSCH, 0.03, 1e-3, 1e-3).ravel()
            return y / x

        peers.append(looped("OpenCV loop", slope, host, count=256))
    if installed("skimage"):
        from skimage.measure import LineModelND, ransac

        def consensus(points):
            x, y = ransac(points, LineModelND, 2, 0.03, stop_probability=0.9999, rng=0)[0].direction
            return y / x

        peers.append(looped("scikit-image", consensus, host))
    ours = Entry("jaxfit", lambda: run(jaxfit.fit_line, points), lambda out: out.fit.slope)
    return Race(
        (points,),
        ours,
        peers,
        jaxfit.fit_line(np.float64(inliers)).slope,
        5e-3,
        partial(run, jaxfit.fit_line),
    )


def regression(count, length, columns):
    a, good = random(count, length, columns), int(0.8 * length)
    b = a.sum(-1) + 0.01 * random(count, length, seed=1)
    b[:, good:] += 5 * random(count, length - good, seed=2)
    data, peers = jax.device_put((a, b)), []
    if installed("statsmodels"):
        from statsmodels.api import RLM, robust

        peers.append(
            looped("statsmodels", lambda a, b: RLM(b, a, robust.norms.TukeyBiweight()).fit().params, a, b)
        )
    expected = jaxfit.lstsq(np.float64(a[:CHECKED, :good]), b[:CHECKED, :good]).coef
    run = partial(jaxfit.robust, jaxfit.lstsq)
    return Race(
        data, Entry("jaxfit", lambda: run(*data), lambda out: out.fit.coef), peers, expected, 5e-3, run
    )


def table(path):
    host = np.float32(np.loadtxt(path))
    points, peers = jax.device_put(host), []
    run = partial(jaxfit.ransac, jaxfit.fit_plane, key=KEY, threshold=0.01)
    if installed("open3d"):
        import open3d

        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(np.float64(host)))
        peers.append(
            Entry(
                "Open3D", lambda: cloud.segment_plane(0.01, 3, 10_000, 0.9999), lambda out: np.abs(out[0][:3])
            )
        )
    ours = Entry("jaxfit", lambda: run(points), lambda out: np.abs(out.fit.normal))
    return Race((points,), ours, peers, np.array([0.016190, 0.837697, 0.545895]), 1e-5, run)


def cases():
    count = 4_001 * (32 if on_gpu() else 1)
    for how in "robust", "ransac":
        yield Case(f"{how} lines {count} x 100", partial(lines, how, count, 100))
    yield Case(f"robust lstsq {count} x 100 x 3", partial(regression, count, 100, 3))
    if path := os.environ.get("TABLE_SCENE"):
        yield Case("ransac plane, table scene", partial(table, path))
