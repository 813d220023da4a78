"""The error of each least-squares method against condition number: `python -m benchmarks.accuracy`."""

import jax
import mpmath
import numpy as np

import jaxfit
from benchmarks.regression import solvers

CONDITIONS = {np.float32: [1e1, 1e2, 1e3, 1e4, 1e5, 1e6], np.float64: [1e1, 1e4, 1e6, 1e8, 1e10, 1e12]}
SHAPE = 20, 50, 5


def problems(condition, dtype):
    """Rotated, so that no scaling of columns helps. The residual is near the least singular value."""
    rng, (count, _, n) = np.random.default_rng(0), SHAPE
    u, v = (np.linalg.qr(rng.standard_normal(shape))[0] for shape in (SHAPE, (count, n, n)))
    a = u * np.geomspace(1, 1 / condition, n) @ v
    return a.astype(dtype), (a.sum(-1) + rng.standard_normal(SHAPE[:2]) / condition / 10).astype(dtype)


def exact(a, b):
    with mpmath.workdps(60):
        return np.array(
            [float(x) for x in mpmath.lu_solve(mpmath.matrix(a.tolist()), mpmath.matrix(b.tolist()))]
        )


def row(a, b):
    expected = np.array(list(map(exact, a, b)))

    def error(found):
        return f"{(np.abs(found - expected).max(-1) / np.abs(expected).max(-1)).max():.0e}"

    fits = {
        f'`"{name}"`': jaxfit.lstsq(a, b, method=name) for name in ("auto", "qr", "svd", "normal", "eigh")
    }
    cells = {name: error(fit.coef) + ("" if fit.ok.all() else " *") for name, fit in fits.items()}
    cells["NumPy"] = error(np.array([np.linalg.lstsq(*pair)[0] for pair in zip(a, b)]))
    return cells | {name: error(jax.vmap(solve)(a, b)) for name, solve in solvers("auto").items()}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for dtype, conditions in CONDITIONS.items():
        rows = [row(*problems(condition, dtype)) for condition in conditions]
        print(f"\n| {dtype.__name__} |", " | ".join(f"{x:.0e}" for x in conditions), "|")
        print("|" + " --- |" * (len(conditions) + 1))
        for name in rows[0]:
            print(f"| {name} |", " | ".join(cells[name] for cells in rows), "|")
