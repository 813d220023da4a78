"""Every shape of loop gives the same answers, those that only a GPU would run too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit._numerics.double import Double
from jaxfit._numerics.emit import emit
from jaxfit._numerics.loops import sum_rows
from jaxfit._numerics.svd import jacobi
from tests.support import assert_close


@pytest.mark.parametrize("length", [5, 100, 3000])
def test_sums_in_the_shape_for_a_gpu(length):
    rows = np.random.default_rng(0).standard_normal((7, length, 2), np.float32)

    def products(row):
        return row[:, None] * row[None]

    (sums,) = emit(products, jax.make_jaxpr(products)(rows[0, 0]), [rows], [(7, 1)], "gpu")
    assert_close(sums[:, 0], rows.mT @ rows, 1e-5)


@pytest.mark.optimised
@pytest.mark.parametrize("shape", [(701, 5, 2), (3, 3001, 3), (41, 77, 20), (2101, 1009, 2), (2101, 1010, 1)])
def test_vector_sums_on_a_cpu(shape):
    rows = np.float64(np.random.default_rng(0).integers(-9, 10, shape))

    def products(row):
        return row[:, None] * row[None]

    with jax.enable_x64(True):
        sums = jax.jit(lambda rows: sum_rows(lambda _, row: products(row), 1, None, rows))(rows)
    np.testing.assert_array_equal(sums, rows.mT @ rows)


@pytest.mark.optimised
@pytest.mark.parametrize(("fn", "width"), [(jnp.square, 186), (jax.lax.erfc, 16)])
def test_sums_too_long_for_one_reducer_do_not_abort_the_compiler(fn, width):
    rows = np.random.default_rng(0).standard_normal((5, 500, width), np.float32)
    with jax.enable_x64(True):
        sums = jax.jit(lambda rows: sum_rows(lambda _, row: fn(row.astype(float)), 1, None, rows))(rows)
        assert_close(sums, fn(np.float64(rows)).sum(1), 1e-13)


@pytest.mark.optimised
def test_vector_sums_reorder_nothing_within_a_term():
    a, b = np.random.default_rng(0).standard_normal((2, 50, 101))

    def lost(_, a, b):
        return (Double.of(2.0**60 * a) + b).low

    with jax.enable_x64(True):
        sums = jax.jit(lambda a, b: sum_rows(lost, 1, None, a, b))(1 + np.abs(a), b)
    assert_close(sums, b.sum(1), 1e-14)


@pytest.mark.parametrize("order", [9, 20])
def test_jacobi_on_wide_matrices_of_any_rank(order):
    matrices = np.random.default_rng(0).standard_normal((3, order, order))
    matrices[1, :, 4:], matrices[2] = 0, matrices[2, :, :3] @ matrices[2, :3]
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        u, s, v = jax.device_get(jax.jit(jacobi)(matrices))
    assert_close((u.mT * s[:, None] @ v, v @ v.mT), (matrices, np.tile(np.eye(order), (3, 1, 1))), 1e-13)
    assert_close(-np.sort(-s), np.linalg.svd(matrices, compute_uv=False), 1e-13)
