"""Curves, curved shapes, York's line and alignment."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks import by_hand
from benchmarks.harness import CHECKED, Case, Entry, Race, installed, jitted, looped, on_gpu, random


def spot(p, pixel):
    return p[0] * jnp.exp(-((pixel[0] - p[1]) ** 2 + (pixel[1] - p[2]) ** 2) / (2 * p[3] ** 2)) + p[4]


def spots(count, side, gradient=False):
    rng, pixel = np.random.default_rng(0), tuple(np.indices((side, side), np.float32).reshape(2, -1))
    truth = np.array([500, (side - 1) / 2, (side - 1) / 2, side / 5, 10]) + rng.uniform(
        -0.5, 0.5, (count, 5)
    ) * [0, 1, 1, 0, 0]
    host = (
        np.float32(rng.poisson(spot(truth.T[..., None], pixel))),
        np.float32(truth * rng.uniform(0.9, 1.1, truth.shape)),
    )
    data = jax.device_put(host)

    def errors(p, y):
        return spot(p, pixel) - y

    def ours(y, start):
        return jaxfit.fit_curve(spot, pixel, y, start=start).params

    def run(fn):
        return jax.jit(jax.grad(lambda *xs: fn(*xs)[:, 1].sum())) if gradient else fn

    others = {"JAX by hand": lambda y, start: by_hand.marquardt(partial(errors, y=y), start, None, 4)[0]}
    if installed("optimistix"):
        import optimistix as optx

        solver = optx.LevenbergMarquardt(rtol=1e-3, atol=1e-2)
        others["optimistix"] = lambda y, start: (
            optx.least_squares(errors, solver, start, y, throw=False).value
        )
    peers = [jitted(name, run(jax.vmap(fn)), *data, fraction=1 / 4) for name, fn in others.items()]
    with jax.enable_x64(True):
        exact = jax.vmap(lambda y, start: by_hand.marquardt(partial(errors, y=y), start, None, 30)[0])
        expected = np.asarray(run(exact)(*(np.float64(x[:CHECKED]) for x in host)))
    return Race(
        data,
        Entry("jaxfit", partial(run(ours), *data)),
        peers,
        expected,
        1e-5 if gradient else 5e-7,
        run(ours),
    )


def noisy(exact, dtype=np.float32):
    """Points with 1% of noise, each set turned and moved."""
    turns = np.linalg.qr(random(len(exact), exact.shape[-1], exact.shape[-1], seed=2))[0]
    return (
        (exact + 0.01 * random(*exact.shape, seed=3)) @ turns + random(len(exact), 1, exact.shape[-1])
    ).astype(dtype)


def on_shape(name, count, length, order=2):
    angle = np.random.default_rng(0).uniform(0, 5, (count, length))
    if name == "sphere":
        points = random(count, length, order)
        return noisy(points / np.linalg.norm(points, axis=-1, keepdims=True))
    height = [random(count, length)] if name == "cylinder" else []
    return noisy(np.stack([np.cos(angle) * (2 if name == "ellipse" else 1), np.sin(angle), *height], -1))


def in_float64(fn, *host, **options):
    """The second output of a peer, at its most accurate."""
    with jax.enable_x64(True):
        return np.asarray(
            jax.jit(jax.vmap(partial(fn, **options)))(*(np.float64(x[:CHECKED]) for x in host))[1]
        )


def second(out):
    return out[1]


def shape(name, size, **options):
    host, is_algebraic = on_shape(name, *size), bool(options)
    points, fit = jax.device_put(host), partial(getattr(jaxfit, f"fit_{name}"), **options)
    plain = getattr(by_hand, "sphere" if name == "circle" else name)
    peers = [
        jitted(
            "JAX by hand", jax.vmap(partial(plain, steps=0) if is_algebraic else plain), points, answer=second
        )
    ]
    if is_algebraic and size[2] == 2 and installed("skimage"):
        from skimage import measure

        model = measure.CircleModel if name == "circle" else measure.EllipseModel
        peers.append(
            looped(
                "scikit-image",
                model.from_estimate,
                host,
                answer=lambda out: [(m.residuals(p) ** 2).mean() for m, p in zip(out, host)],
            )
        )
    if is_algebraic and name == "ellipse" and installed("cv2"):
        import cv2

        def mse(box, points):
            model = measure.EllipseModel(box[0], np.array(box[1]) / 2, np.radians(box[2]))
            return (model.residuals(points) ** 2).mean()

        peers.append(
            looped(
                "OpenCV loop",
                cv2.fitEllipse,
                host,
                count=1024,
                answer=lambda out: [*map(mse, out[:CHECKED], host)],
            )
        )
    # Algebraic fits differ, so each is checked against the true minimum, and only roughly.
    expected, tolerance = in_float64(plain, host, steps=50), 0.05 if is_algebraic else 5e-7
    return Race(
        (points,), Entry("jaxfit", lambda: fit(points), lambda out: out.mse), peers, expected, tolerance, fit
    )


def with_errors(count, length):
    sigma = np.float32(np.random.default_rng(0).uniform(0.02, 0.2, (count, length, 2)))
    return random(count, length, 1) * np.float32([1, 0.7]) + sigma * random(count, length, 2, seed=1), sigma


def york(count, length):
    host = with_errors(count, length)
    data = jax.device_put(host)
    peers = [jitted("JAX by hand", jax.vmap(by_hand.york), *data, answer=second)]
    if installed("odrpack"):
        from odrpack import odr_fit

        def one(points, sigma):
            (x, y), (wx, wy) = np.float64(points.T.copy()), np.float64(sigma.T.copy()) ** -2
            return odr_fit(lambda x, p: p[0] * x + p[1], x, y, np.ones(2), weight_x=wx, weight_y=wy).res_var

        peers.append(looped("odrpack", one, *host))

    def fit(points, sigma):
        return jaxfit.fit_york(points, sigma=sigma)

    return Race(
        data,
        Entry("jaxfit", lambda: fit(*data), lambda out: out.mswd),
        peers,
        in_float64(by_hand.york, *host, steps=30),
        compiled=fit,
    )


def alignment(*size):
    source = random(*size, seed=4)
    host = source, noisy(source)
    data = jax.device_put(host)
    peers = [jitted("JAX by hand", jax.vmap(by_hand.align), *data, answer=second)]
    ours = Entry("jaxfit", lambda: jaxfit.align(*data), lambda out: out.mse)
    return Race(data, ours, peers, in_float64(by_hand.align, *host), compiled=jaxfit.align)


def cases():
    grow = 32 if on_gpu() else 1
    yield Case(f"spots {2**15 * grow} x 25", partial(spots, 2**15 * grow, 5), 2, 6)
    yield Case(f"spots {2**13 * grow} x 121", partial(spots, 2**13 * grow, 11), 2, 4)
    yield Case(f"spots gradient {2**13 * grow} x 49", partial(spots, 2**13 * grow, 7, True))
    for name, order in ("circle", 2), ("sphere", 3), ("ellipse", 2), ("cylinder", 3):
        size = (2_001 if name == "cylinder" else 20_001) * grow, 50, order
        title = f"{name} {size[0]} x {size[1]}"
        yield Case(title, partial(shape, name, size))
        if name != "cylinder":
            yield Case(f"{title}, algebraic", partial(shape, name, size, method="algebraic"))
    yield Case(f"york {20_001 * grow} x 50", partial(york, 20_001 * grow, 50))
    for size in (50_001 * grow, 20, 3), (50_001 * grow, 20, 2):
        yield Case(f"align {' x '.join(map(str, size))}", partial(alignment, *size))
