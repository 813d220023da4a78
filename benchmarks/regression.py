"""Linear least squares."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks.harness import CHECKED, Case, Entry, Race, installed, jitted, on_gpu, random, torched


def system(shape, dtype=np.float32):
    a = random(*shape, dtype=dtype)
    return a, a @ np.linspace(1, 2, shape[-1], dtype=dtype) + random(*shape[:-1], seed=1, dtype=dtype)


def exact(a, b):
    return np.array(
        [np.linalg.lstsq(*(np.asarray(v, float) for v in pair))[0] for pair in zip(a[:CHECKED], b)]
    )


def by_qr(a, b):
    q, r = jnp.linalg.qr(a)
    return jax.scipy.linalg.solve_triangular(r, b @ q)


def by_svd(a, b):
    return jnp.linalg.lstsq(a, b)[0]


def by_lineax(a, b, solver="QR"):
    import lineax

    return lineax.linear_solve(
        lineax.MatrixLinearOperator(a), b, getattr(lineax, solver)(), throw=False
    ).value


def by_torch(a, b, driver):
    import torch

    return torch.linalg.lstsq(a, b[..., None], driver=driver).solution[..., 0]


def solvers(method):
    """The JAX peers that run this method."""
    found = {} if method == "svd" else {"JAX QR": by_qr}
    found |= {} if method == "qr" else {"jnp.linalg.lstsq": by_svd}
    if installed("lineax"):
        solver = "SVD" if method == "svd" else "QR"
        found[f"lineax {solver}"] = partial(by_lineax, solver=solver)
    return found


def part_of(shape):
    """On a GPU most peers loop over the batch."""
    return min(1, 256 / shape[0]) if on_gpu() else 1


def plain(shape, method="auto", call="plain"):
    host = system(shape, np.float64 if call == "float64" else np.float32)
    data, fit = host if call == "NumPy" else jax.device_put(host), partial(jaxfit.lstsq, method=method)
    run = {"jit": jax.jit(fit), "vmap": jax.vmap(fit)}.get(call, fit)
    peers = [
        jitted(name, jax.vmap(fn), *data, fraction=part_of(shape)) for name, fn in solvers(method).items()
    ]
    if installed("torch") and not (method == "svd" and on_gpu()):
        solve = partial(by_torch, driver="gelsd" if method == "svd" else "gels")
        peers.append(torched("torch", solve, *host, fraction=part_of(shape) if shape[1] > 256 else 1))
    normal = jax.vmap(lambda a, b: jnp.linalg.solve(a.T @ a, b @ a))
    peers.append(jitted("normal equations", normal, *data, is_peer=False))
    return Race(
        data, Entry("jaxfit", lambda: run(*data), lambda out: out.coef), peers, exact(*host), compiled=fit
    )


def gradient(shape):
    def of(solve):
        return jax.jit(jax.grad(lambda a, b: (solve(a, b) ** 2).sum(), (0, 1)))

    host = system(shape)
    data, ours = jax.device_put(host), of(lambda a, b: jaxfit.lstsq(a, b).coef)
    with jax.enable_x64(True):
        expected = np.asarray(of(jax.vmap(by_qr))(*(x[:CHECKED].astype(float) for x in host))[0])
    first = {"answer": lambda out: out[0]}
    peers = [
        jitted(name, of(jax.vmap(fn)), *data, fraction=part_of(shape), **first)
        for name, fn in solvers("auto").items()
    ]
    return Race(data, Entry("jaxfit", lambda: ours(*data), **first), peers, expected, compiled=ours)


def shared(shape):
    """One design, and a target for each pixel."""
    host = random(*shape[1:]), random(*shape[:2], seed=1)
    a, b = jax.device_put(host)
    peers = [
        jitted("jnp.linalg.lstsq", lambda b: jnp.linalg.lstsq(a, b.T)[0].T, b),
        jitted("JAX QR", jax.vmap(partial(by_qr, a)), b),
    ]
    ours = Entry("jaxfit", lambda: jaxfit.lstsq(a, b), lambda out: out.coef)
    return Race((a, b), ours, peers, exact([host[0]] * CHECKED, host[1]), compiled=jaxfit.lstsq)


def polynomial(shape, degree):
    x = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    y = np.exp(x) + random(*shape) / 10
    data, fit = jax.device_put((x, y)), partial(jaxfit.fit_polynomial, degree=degree)
    peers = [
        jitted(
            "jnp.polyfit",
            jax.vmap(lambda x, y: jnp.polyfit(x, y, degree)[::-1]),
            *data,
            fraction=part_of(shape),
        ),
        jitted(
            "JAX QR",
            jax.vmap(lambda x, y: by_qr(jnp.vander(x, degree + 1, True), y)),
            *data,
            fraction=part_of(shape),
        ),
    ]
    expected = exact(x[:CHECKED, :, None].astype(float) ** np.arange(degree + 1), y)
    return Race(
        data, Entry("jaxfit", lambda: fit(*data), lambda out: out.coef), peers, expected, compiled=fit
    )


def cases():
    def case(name, race, shape, *args, ratio=2, milliseconds=None):
        return Case(
            name.format(" x ".join(map(str, shape))), partial(race, shape, *args), ratio, milliseconds
        )

    grow = 16 if on_gpu() else 1
    table = [(2**16, 32, 3, 12, 0.5), (2**14, 128, 4, 6, 0.35), (2**13, 128, 8, 4, 0.6)]
    for count, m, n, ratio, ms in [*table, (2048, 256, 16, 2, 1.4), (512, 512, 32, 2, 1.9)]:
        yield case("lstsq {}", plain, (count * grow, m, n), ratio=ratio, milliseconds=ms)
    yield case("lstsq {}", plain, (1, 2**20 * (4 if on_gpu() else 1), 21), ratio=4, milliseconds=1.0)
    for count, m, n, *_ in table:
        for method in "qr", "svd":
            yield case(f"lstsq {{}}, {method}", plain, (count * grow, m, n), method)
    for call in "jit", "vmap", "NumPy", "float64":
        yield case(f"lstsq {{}}, {call}", plain, (20_001, 53, 5), "auto", call)
    yield case("lstsq {}", plain, (1000, 13, 7))
    yield case("lstsq {}, float64", plain, (2048, 256, 16), "auto", "float64")
    yield case("lstsq gradient {}", gradient, (16384, 128, 4))
    yield case("lstsq gradient {}", gradient, (2048, 256, 16))
    yield case("lstsq {}, shared design", shared, (100_003, 100, 4))
    yield case("polynomial {}, degree 3", polynomial, (30_001, 100), 3)
    yield case("polynomial {}, degree 9", polynomial, (1, 2_000_003), 9)
