"""The loops that only a GPU would run give the same answers here."""

import jax
import numpy as np
import pytest

from jaxfit._numerics.emit import emit
from jaxfit._numerics.svd import jacobi
from tests.support import assert_close


@pytest.mark.parametrize("length", [5, 100, 3000])
def test_sums_in_the_shape_for_a_gpu(length):
    rows = np.random.default_rng(0).standard_normal((7, length, 2), np.float32)

    def products(row):
        return row[:, None] * row[None]

    (sums,) = emit(products, jax.make_jaxpr(products)(rows[0, 0]), [rows], [(7, 1)], "gpu")
    assert_close(sums[:, 0], rows.mT @ rows, 1e-5)


@pytest.mark.parametrize("order", [9, 20])
def test_jacobi_on_wide_matrices_of_any_rank(order):
    matrices = np.random.default_rng(0).standard_normal((3, order, order))
    matrices[1, :, 4:], matrices[2] = 0, matrices[2, :, :3] @ matrices[2, :3]
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        u, s, v = jax.device_get(jax.jit(jacobi)(matrices))
    assert_close((u.mT * s[:, None] @ v, v @ v.mT), (matrices, np.tile(np.eye(order), (3, 1, 1))), 1e-13)
    assert_close(-np.sort(-s), np.linalg.svd(matrices, compute_uv=False), 1e-13)
