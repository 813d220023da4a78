"""Large inputs take loops of their own, in parts and as vectors. Their answers are those of small ones."""

import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit
from jaxfit._numerics.seal import sealed
from tests.support import assert_close

pytestmark = pytest.mark.optimised


def with_gradients(answer, *args):
    def loss(*args):
        out = answer(*args)
        return (out**2).sum(), out

    return jax.jit(jax.grad(loss, range(len(args)), has_aux=True))(*args)


def regression(rows, weights):
    return jaxfit.lstsq(rows[..., 1:], rows[..., 0], weights).coef


def flatness(points, weights):
    return jaxfit.fit_subspace(points, weights, dim=1).variances


def variances(points, weights):
    groups = np.arange(points.shape[-2]) % 3
    found = jaxfit.grouped_moments(points, weights=weights, groups=groups, num_groups=3)
    return found.covariance


@pytest.mark.parametrize(
    ("answer", "copies", "length", "width"),
    [(flatness, 20_001, 9, 3), (flatness, 701, 50, 20), (regression, 701, 40, 15), (variances, 701, 30, 2)],
)
def test_copies_of_a_few_sets_and_their_gradients(answer, copies, length, width):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((5, length, width), np.float32)
    weights = np.float32(rng.uniform(0.5, 2, (5, length)))
    points[0, -1], weights[0, -1] = np.nan, 0

    def copied(tree):
        return jax.tree.map(lambda x: np.concatenate([np.asarray(x)] * copies), tree)

    expected = copied(with_gradients(answer, points, weights))
    assert_close(with_gradients(answer, *copied((points, weights))), expected, 1e-6)


def test_the_gradient_of_many_windows():
    points, window = np.random.default_rng(0).standard_normal((100_003, 2), np.float32), 4

    def by_windows(points):
        return jaxfit.rolling_moments(points, window=window).covariance[window - 1 :, 0, 0]

    def by_slices(points):
        return jnp.stack([points[i : len(points) - window + 1 + i, 0] for i in range(window)]).var(0)

    assert_close(with_gradients(by_windows, points), with_gradients(by_slices, points), 1e-5)


def many_lapack_calls_at_once():
    matrices = np.tile(np.eye(12, dtype=np.float32), (1000, 1, 1))
    for fn in jnp.linalg.cholesky, jnp.linalg.eigh, jnp.linalg.inv, jnp.linalg.svd:
        run = jax.jit(lambda x, fn=fn: sealed(lambda x: [fn(k * x) for k in range(2, 10)], (x,)))
        for _ in range(30):
            jax.block_until_ready(run(matrices))
        assert_close(run(matrices)[0], fn(2 * matrices), 1e-6)


def test_lapack_calls_that_outnumber_the_threads_do_not_deadlock():
    call = "from tests.test_large_inputs import many_lapack_calls_at_once as run; run()"
    subprocess.run(
        [sys.executable, "-c", call], cwd=pathlib.Path(__file__).parents[1], check=True, timeout=300
    )
