"""Lines, planes and subspaces."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks import by_hand
from benchmarks.harness import CHECKED, Case, Entry, Race, installed, jitted, on_gpu, random, torched


def formula(points, weights=None):
    """The line by two passes of means."""
    mean = partial(jnp.average, axis=-1, weights=weights)
    x, y = points[..., 0], points[..., 1]
    mx, my = mean(x), mean(y)
    x, y = x - mx[..., None], y - my[..., None]
    xx, yy, xy = mean(x * x), mean(y * y), mean(x * y)
    theta = (jnp.arctan2(xy, (xx - yy) / 2) + np.pi) / 2
    return (xx + yy) / 2 - jnp.hypot((xx - yy) / 2, xy), mx * jnp.cos(theta) + my * jnp.sin(theta), theta


def by_eigh(points, weights=None, xp=jnp):
    """The variances, ascending, the axes as columns, and the centroid."""
    shares = (
        1 / points.shape[-2] if weights is None else (weights / weights.sum(-1, keepdims=True))[..., None]
    )
    mean = (shares * points).sum(-2, keepdims=True)
    return *xp.linalg.eigh((shares * (points - mean)).mT @ (points - mean)), mean


def least_variance(*data):
    return by_eigh(*(np.asarray(x[:CHECKED], float) for x in data), xp=np)[0][:, 0]


def points_and_weights(shape, weighted, dtype=np.float32):
    points = random(*shape, dtype=dtype) * np.linspace(2, 0.5, shape[-1], dtype=dtype)
    return (points, np.abs(random(*shape[:-1], seed=1, dtype=dtype))) if weighted else (points,)


def mse_of_lines(points, directions):
    """The check of a peer that returns directions alone."""
    offsets, (x, y) = points - points.mean(-2, keepdims=True), np.asarray(directions)[: len(points), :2].T
    return ((offsets[..., 0] * y[:, None] - offsets[..., 1] * x[:, None]) ** 2).mean(-1)


def flat(fit, shape, weighted=False, call="plain"):
    host = points_and_weights(shape, weighted, np.float64 if call == "float64" else np.float32)
    data = host if call == "NumPy" else jax.device_put(host)
    run = {"jit": jax.jit(fit), "vmap": jax.vmap(fit)}.get(call, fit)
    part = min(1, 2**16 / shape[0]) if on_gpu() else 1  # cuSOLVER refuses larger batches.
    peers = [jitted("JAX eigh", by_eigh, *data, fraction=part, answer=lambda out: out[0][:, 0])]
    if installed("torch"):
        import torch

        peers.append(torched("torch eigh", lambda *xs: by_eigh(*xs, xp=torch)[0][:, 0], *host, fraction=part))
    if shape[-1] == 2:
        peers.append(jitted("jnp formula", formula, *data, answer=lambda out: out[0]))
        peers += [] if weighted or call == "float64" else line_libraries(host[0])
    ours = Entry("jaxfit", lambda: run(*data), lambda out: out.variances[:, -1] if shape[-1] > 2 else out.mse)
    return Race(data, ours, peers, least_variance(*host), compiled=fit)


def line_libraries(points):
    peers, check = [], partial(mse_of_lines, points[:CHECKED].astype(float))
    if installed("kornia"):
        from kornia.geometry.line import fit_line

        peers.append(
            torched(
                "kornia", lambda p: fit_line(p).direction.data, points, answer=lambda out: check(out.cpu())
            )
        )
    if installed("cv2") and not on_gpu():
        import cv2

        part = points[: max(CHECKED, len(points) // 16)]

        def loop():
            return [cv2.fitLine(p, cv2.DIST_L2, 0, 0.01, 0.01) for p in part]

        peers.append(
            Entry("OpenCV loop", loop, lambda out: check(np.array(out)[..., 0]), len(part) / len(points))
        )
    return peers


def gradient(fit, shape, argument):
    host = points_and_weights(shape, weighted=True)
    data = jax.device_put(host)

    def of(mse):
        return jax.jit(jax.grad(lambda *xs: mse(*xs).sum(), argument))

    with jax.enable_x64(True):
        expected = np.asarray(
            of(lambda *xs: by_eigh(*xs)[0][:, 0])(*(x[:CHECKED].astype(float) for x in host))
        )
    ours = of(lambda *xs: fit(*xs).mse)
    peers = [
        jitted("JAX eigh", of(lambda *xs: by_eigh(*xs)[0][:, 0]), *data, fraction=1 / 8 if on_gpu() else 1)
    ]
    if shape[-1] == 2:
        peers.append(jitted("jnp formula", of(lambda *xs: formula(*xs)[0]), *data))
    return Race(data, Entry("jaxfit", lambda: ours(*data)), peers, expected, compiled=ours)


def descent(shape, steps):
    (host,) = points_and_weights(shape, weighted=False)
    points = jax.device_put(host)
    ours = Entry("jaxfit", lambda: jaxfit.descend_line(points, steps=steps), lambda out: out.mse)
    return Race(
        (points,),
        ours,
        [
            jitted(
                "optax on the points",
                jax.vmap(partial(by_hand.descent, steps=steps)),
                points,
                answer=lambda out: out[1],
            )
        ],
        least_variance(host),
    )


def one_line(on_device):
    (host,) = points_and_weights((100, 2), weighted=False)
    points = jax.device_put(host) if on_device else host
    check = partial(mse_of_lines, host[None].astype(float))
    peers = [jitted("jnp formula", formula, points, answer=lambda out: out[0], is_peer=False)]
    if installed("skimage"):
        from skimage.measure import LineModelND

        peers.append(
            Entry("scikit-image", lambda: LineModelND.from_estimate(host), lambda out: check([out.direction]))
        )
    ours = Entry("jaxfit", lambda: jaxfit.fit_line(points), lambda out: out.mse)
    return Race((points,), ours, peers, least_variance(host[None]))


def cases():
    line, plane, grow = jaxfit.fit_line, jaxfit.fit_plane, 16 if on_gpu() else 1

    def case(name, race, fit, shape, *args, ratio=2, milliseconds=None, **options):
        title = f"{name} {' x '.join(map(str, shape))}" + "".join(
            f", {x}" for x in options.values() if x is not True
        )
        return Case(title, partial(race, fit, shape, *args, **options), ratio, milliseconds)

    half = max(1, grow // 2)
    yield case("line", flat, line, (2**18 * grow, 16, 2), ratio=5, milliseconds=0.35)
    yield case("line", flat, line, (2**15 * half, 256, 2), ratio=4, milliseconds=0.27)
    yield case("line", flat, line, (64 * half, 2**17, 2), milliseconds=0.25)
    yield case(
        "line gradient in points", gradient, line, (2**15 * half, 256, 2), 0, ratio=6, milliseconds=0.65
    )
    yield case("line gradient in weights", gradient, line, (2**15 * half, 256, 2), 1, ratio=6)
    yield case("plane", flat, plane, (2**17 * grow, 32, 3), ratio=10, milliseconds=0.7)
    yield Case("one line of 100 points", partial(one_line, True), 1)
    yield Case("one line of 100 points, NumPy", partial(one_line, False), 1)
    for call in "jit", "vmap", "NumPy", "float64":
        yield case("line", flat, line, (50_001, 77, 2), call=call)
    yield case("weighted line", flat, line, (100_003, 13, 2), weighted=True)
    yield case("weighted plane", flat, plane, (1000, 13, 3), weighted=True)
    yield case("plane", flat, plane, (50_001, 27, 3), call="float64")
    yield case("plane gradient in points", gradient, plane, (50_001, 27, 3), 0)
    for shape in (30_001, 40, 4), (10_001, 100, 7), (500, 400, 40):
        yield case("subspace", flat, partial(jaxfit.fit_subspace, dim=2), shape)
    yield Case("descent 4096 x 256 x 2, 100 steps", partial(descent, (4096, 256, 2), 100))
