"""Linear least squares, by every method."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import statsmodels.api as sm

from jaxfit import Status, lstsq
from tests.support import assert_close, derivative

METHODS = ["auto", "qr", "svd", "normal", "eigh"]


def conditioned(shape, condition, dtype=float, seed=0):
    """Systems of this condition number, which no scaling of the columns improves."""
    rng, n = np.random.default_rng(seed), shape[-1]
    u, v = (np.linalg.qr(rng.standard_normal(s))[0] for s in (shape, (*shape[:-2], n, n)))
    a = u * np.geomspace(1, 1 / condition, n, axis=-1)[..., None, :] @ v
    b = a.sum(-1) + rng.standard_normal(shape[:-1]) / np.asarray(condition)[..., None]
    return a.astype(dtype), b.astype(dtype)


def by_pinv(a, b, rcond=1e-14):
    return (np.linalg.pinv(np.asarray(a, float), rcond) @ np.asarray(b, float)[..., None])[..., 0]


def errors(actual, expected):
    return np.abs(actual - expected).max(-1) / np.abs(expected).max(-1)


def test_worked_answers():
    x = np.array([[-2, -1, 0, 1, 2], [-2, -1, 1, 1, 2], [-1, 0, 0, 1, 0]])
    y = [[-2, -1, 1, 2, 2], [-2, -1, 1, 2, 2], [2, 1, 0, 6, 0]]
    fit = lstsq(x[..., None] ** np.array([[0, 1], [0, 1], [1, 2]])[:, None], y)
    assert fit.ok.all()
    assert_close(fit.coef, np.array([[2 / 5, 11 / 10], [5 / 27, 29 / 27], [2, 4]]), 1e-15)
    assert_close((fit.rss[2], fit[0].singular_values()), (1, np.sqrt([10, 5])), 1e-13)


@pytest.mark.parametrize("method", METHODS)
def test_no_method_is_ok_and_wrong(method):
    """An ill-conditioned, an underdetermined and a deficient problem sit among easy ones."""
    conditions = np.resize([10, 1e4, 1e7, 1e10, 10, 10, 10, 10], 2400)
    a, b = conditioned((2400, 12, 4), conditions)
    a[4, :, 3], a[5, 3:], b[5, 3:] = a[4, :, 0] - a[4, :, 1], 0, 0
    fit, squares = lstsq(a, b, method=method), method in ("normal", "eigh")
    expected = (conditions < 1e5) | (not squares)
    expected[4:6] = False
    np.testing.assert_array_equal(fit.ok[conditions != 1e7], expected[conditions != 1e7])
    error = errors(fit.coef, by_pinv(a, b))
    assert (
        error[fit.ok] < np.minimum(conditions ** (1 + squares) * 1e-14, 1e-5 if squares else 1)[fit.ok]
    ).all()
    assert error[4:6].max() < 1e-12
    assert fit.rank[4:6].tolist() == [3, 3]


def test_float32_values_and_gradients_at_condition_1e4():
    a, b = conditioned((300, 40, 5), 1e4, np.float32)

    def by_qr(a, b):
        q, r = jnp.linalg.qr(a)
        return jax.scipy.linalg.solve_triangular(r, b @ q)

    def gradient(solve):
        return jax.jit(jax.grad(lambda a, b: solve(a, b).sum(), (0, 1)))

    with jax.enable_x64(True):
        expected = jax.device_get(gradient(jax.vmap(by_qr))(a.astype(float), b.astype(float)))
    assert errors(lstsq(a, b).coef, by_pinv(a, b)).max() < 3e-7
    assert errors(jax.vmap(by_qr)(a, b), by_pinv(a, b)).max() > 1e-4
    for actual, right in zip(gradient(lambda a, b: lstsq(a, b).coef)(a, b), expected):
        assert errors(np.reshape(actual, (300, -1)), right.reshape(300, -1)).max() < 3e-7
    a, b = conditioned((300, 40, 5), 3e5, np.float32)
    assert errors(lstsq(a, b).coef, by_pinv(a, b)).max() < 3e-7


@pytest.mark.optimised
def test_float64_reaches_the_exact_solution_with_weights_ridge_and_intercept():
    """Only a compensated residual can, so this fails if the compiler optimises the compensation away."""
    a, b = conditioned((4, 15, 3), np.array([10, 1e4, 1e7, 1e9]))
    a, b, weights, ridge = a + 3, b + np.cos(np.arange(15)), np.geomspace(1e-3, 1, 15), 1e-24
    fit = lstsq(a, b, weights, intercept=True, ridge=ridge)
    with mpmath.workdps(80):
        for one, rows, target in zip(fit, a, b):
            design = mpmath.matrix(np.column_stack([rows, np.ones(15)]).tolist())
            w = mpmath.diag(weights.tolist())
            normal = design.T * w * design + mpmath.diag([ridge] * 3 + [0])
            exact = mpmath.lu_solve(normal, design.T * w * mpmath.matrix(target.tolist()))
            np.testing.assert_allclose([*one.coef, one.intercept], list(map(float, exact)), rtol=1e-13)


@pytest.mark.parametrize(
    ("shape", "method", "dtype"),
    [
        ((1024, 256, 16), "auto", np.float32),
        ((3, 70_001, 21), "qr", float),
        ((1, 500, 300), "auto", np.float32),
        ((2, 30, 70), "svd", float),
    ],
)
def test_any_width(shape, method, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal(shape, dtype), rng.standard_normal(shape[:-1], dtype)
    fit = lstsq(a, b, method=method)
    assert (fit.rank == min(shape[1:])).all()
    assert errors(fit.coef, by_pinv(a, b)).max() < (1e-12 if dtype is float else 1e-7)


@pytest.mark.parametrize("constant", ["intercept", "column", "dummies", "none"])
def test_inference_equals_statsmodels(constant):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((2, 30, 3)) + 1
    b = rng.standard_normal(30) + 2
    weights = rng.uniform(1, 4, (2, 30))
    weights[0] = 1
    if constant in ("column", "dummies"):
        a[..., 0] = 0.1 if constant == "column" else 1 - a[..., 1].round()
        a[..., 1] = a[..., 1].round()
    fits = lstsq(a, b, weights, intercept=constant == "intercept")
    design = np.concatenate([a, np.ones((2, 30, 1))], -1) if constant == "intercept" else a
    covariances, errors_ = fits.covariance(), fits.stderr(absolute_sigma=True)
    for i, peer in enumerate([sm.OLS(b, design[0]).fit(), sm.WLS(b, design[1], weights[1]).fit()]):
        fit = fits[i]
        assert_close(
            (fit.rss, fit.r_squared, fit.dof, fits.predict(a)[i]),
            (peer.ssr, peer.rsquared, peer.df_resid, peer.fittedvalues),
            1e-12,
        )
        assert_close((covariances[i], errors_[i]), (peer.cov_params(), peer.bse / peer.scale**0.5), 1e-12)


@pytest.mark.parametrize("method", ["auto", "eigh"])
def test_a_shared_design_equals_its_copies(method):
    (a, _), rng = conditioned((2, 1, 20, 3), np.array([[10], [1e3]]), np.float32), np.random.default_rng(1)
    b = (a @ rng.standard_normal((2, 50, 3, 1)))[..., 0].astype(np.float32) + 100
    b[1, 7, 0] = np.nan
    fit = lstsq(a, b, method=method, intercept=True)
    assert fit._root.shape == (2, 1, 4, 4)
    assert fit.status[1, 7] == Status.INVALID
    centred = [x - x.mean(axis, keepdims=True) for x, axis in ((a.astype(float), -2), (b.astype(float), -1))]
    assert errors(fit.coef, by_pinv(*centred))[fit.ok].max() < 2e-7
    if method != "eigh":
        rss = ((centred[1] - (centred[0] @ by_pinv(*centred)[..., None])[..., 0]) ** 2).sum(-1)
        np.testing.assert_allclose(fit.rss, rss, rtol=1e-6)
        np.testing.assert_allclose(fit.stderr()[1, 3], fit[1, 3].stderr(), rtol=1e-6)


def test_a_shared_design_with_a_mask_for_each_target():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((20, 3), np.float32), rng.standard_normal((50, 20), np.float32)
    mask = rng.random((50, 20)) < 0.7
    assert_close(lstsq(a, np.where(mask, b, np.nan), mask).coef, by_pinv(a * mask[..., None], b * mask), 1e-7)


def test_gradients_through_a_shared_design():
    a, b = conditioned((4, 10, 2), 10, np.float32)

    def loss(a, b):
        fit = lstsq(a, b)
        return (fit.coef**2).sum() + fit.stderr().sum()

    turn = np.cos(9.0 * a[0])
    expected = derivative(lambda t: loss(np.float64(a[0]) + t * np.float64(turn), b), 1e-4)
    assert_close(np.vdot(jax.jit(jax.grad(loss))(a[0], b), turn), expected, 1e-6)


def test_ridge():
    a, b = conditioned((3, 5, 5), 100, np.float32)
    a, b, ridge = a[:, :4], b[:, :4], np.float32([1e-3, 1e3, -1])
    fit, (rows, target) = lstsq(a, b, ridge=ridge), (x[:2].astype(float) for x in (a, b))
    assert fit.status.tolist() == [Status.OK, Status.OK, Status.INVALID]
    solver = np.linalg.inv(rows.mT @ rows + ridge[:2, None, None] * np.eye(5)) @ rows.mT
    coef = (solver @ target[..., None])[..., 0]
    assert_close((fit.coef[:2], fit.covariance(absolute_sigma=True)[:2]), (coef, solver @ solver.mT), 2e-7)
    assert_close(fit.covariance(absolute_sigma=True)[1], solver[1] @ solver[1].T, 2e-7)
    assert_close(fit.rss[:2], ((target - (rows @ coef[..., None])[..., 0]) ** 2).sum(-1), 2e-7)
    assert_close(fit.singular_values()[:2, :4], np.linalg.svd(rows, compute_uv=False), 1e-6)


def test_derivatives_in_the_ridge_and_of_singular_values():
    a, b = conditioned((9, 3), 10)

    def outputs(t):
        fit = lstsq(a + t * jnp.cos(np.arange(27.0)).reshape(9, 3), b, ridge=0.1 + t, intercept=True)
        return fit.coef, fit.intercept, fit.rss, fit.singular_values(), fit.covariance()

    with jax.enable_x64(True):
        assert_close(jax.jit(jax.jacfwd(outputs))(0.0), derivative(outputs, 1e-4), 1e-8)


def test_a_gradient_and_a_hessian_in_the_ridge_alone():
    a, b = conditioned((5, 2), 3, np.float32)

    def outputs(ridge, a=a):
        fit = lstsq(a, b, ridge=ridge)
        return fit.rss + fit.singular_values()[0] + fit.stderr()[1]

    def exact(t):
        return outputs(0.1 + t, np.float64(a))

    found = jax.jit(lambda: jax.jvp(jax.grad(outputs), [jnp.float32(0.1)], [jnp.float32(1)]))()
    assert_close(found, (derivative(exact), derivative(lambda s: derivative(lambda t: exact(s + t)))), 1e-5)


def test_a_shared_design_flags_what_its_corrections_cannot_solve():
    a, b = conditioned((2, 1, 30, 4), np.array([[1e9], [1e13]]))
    fit = lstsq(a, np.concatenate([b, 2 * b], 1), method="qr")
    assert fit.status.tolist() == [[Status.OK] * 2, [Status.DEGENERATE] * 2]
    assert errors(fit.coef[0, :1], by_pinv(a[0], b[0])).max() < 1e-5


def test_the_minimum_norm_solution_has_its_true_derivative():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 4), np.float32) * np.float32([[1, 2, 3, 4]]), np.float32([1, 2])
    expected = jax.jacfwd(lambda a: jnp.linalg.pinv(a) @ b)(a)
    assert_close(jax.jit(jax.jacrev(lambda a: lstsq(a, b).coef))(a), expected, 1e-5)


def test_tied_singular_values():
    a, b = np.tile(np.eye(2, dtype=np.float32), (2, 1)), np.float32([1, 2, 3, 4])
    total, grad = jax.jit(jax.value_and_grad(lambda a: lstsq(a, b, method="svd").coef.sum()))(a)
    assert_close((total, grad), (5, np.repeat([[-1.5, -2], [-0.5, -1]], 2, 0)), 1e-7)


def test_the_rank_cutoff_does_not_grow_with_the_rows():
    a = np.random.default_rng(0).standard_normal((200_000, 2), np.float32) * np.float32([1, 0.01])
    fit = lstsq(a, a[:, 0] + 100 * a[:, 1])
    assert fit.rank == 2
    np.testing.assert_allclose(fit.coef, [1, 100], rtol=1e-7)


def test_deficient_rank_gives_the_shortest_solution_unless_it_fits_worse():
    a = np.arange(1.0, 10).reshape(3, 3)
    rng = np.random.default_rng(0)
    fit = lstsq(a, a[:, 0])
    assert (fit.rank, fit.status) == (2, Status.DEGENERATE)
    assert_close(
        (fit.coef, fit.singular_values()),
        (np.array([5, 2, -1]) / 6, np.linalg.svd(a, compute_uv=False)),
        1e-14,
    )
    u, v, noise = rng.standard_normal((3, 100, 30))
    a = np.stack([u * 1e4, u * 3e4, v * 1e-4], -1).astype(np.float32)
    b = (u + v + 1e-3 * noise).astype(np.float32)
    fit = lstsq(a, b)
    assert (fit.rank == 2).all()
    assert (np.asarray(fit.residuals(a, b) ** 2).sum(-1) < 1.001 * ((1e-3 * noise) ** 2).sum(-1)).all()


def test_columns_that_are_collinear_but_for_rounding():
    celsius = np.random.default_rng(0).uniform(0, 30, 50)
    a = np.stack([np.ones(50), celsius, celsius + 273.15], -1).astype(np.float32)
    assert lstsq(a, a[:, 1]).rank == 2
    assert lstsq(a[:, 1:], a[:, 1], intercept=True).rank == 2
    assert lstsq(a, a[:, 1], rcond=np.float32([1e-12, 0.9])).rank.tolist() == [3, 1]


def test_lines_with_an_intercept():
    """Unix times; a vertical line; NaN under a zero weight; the weight convention; padding and covariance."""
    i, pad = np.arange(8), [0] * 4
    x = [1_700_000_000 + i, np.full(8, 3), i, i, i]
    y = [2 * i + 3, i, np.where(i == 2, np.nan, 2 * i + 1), [0, 1, 1, 3, *pad], [0, 1, 1, 3, *pad]]
    weights = [np.ones(8), np.ones(8), i != 2, [1, 1, 1, 4, *pad], [1, 1, 1, 1, *pad]]
    fit = lstsq(np.array(x)[..., None], np.array(y), np.array(weights), intercept=True)
    assert fit.status.tolist() == [0, Status.DEGENERATE, 0, 0, 0]
    np.testing.assert_allclose(fit.coef[:, 0], [2, 0, 2, 1.016129, 0.9], atol=1e-7)
    np.testing.assert_allclose(
        fit.intercept[:4], [3 - 3_400_000_000, 3.5, 1, -0.177419], rtol=1e-15, atol=1e-6
    )
    assert_close(
        (fit.covariance()[4, 0, 0], fit.covariance(absolute_sigma=True)[4, 0, 0]), (0.07, 0.2), 1e-14
    )


@pytest.mark.optimised
def test_every_slot_of_a_large_batch_equals_the_single_fit():
    a, b = conditioned((5, 3), 10, np.float32)
    coef = np.asarray(lstsq(np.broadcast_to(a, (500_003, 5, 3)), b).coef)
    assert (coef == by_pinv(a, b).astype(np.float32)).all()


def test_a_gpu_gets_no_library_call_that_loops_over_the_batch_and_no_float32_product():
    a, b = np.ones((1000, 64, 40), np.float32), np.ones((1000, 64), np.float32)
    traced = jax.jit(lambda a, b: lstsq(a, b, method="svd").coef).trace(a, b)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert not any("f32" in line for line in products)
    assert not any(name in text for name in ("geqrf", "gesvd", "syevd"))


def test_bad_arguments_name_the_fix():
    a = np.ones((5, 2))
    for b, fix in (
        (np.ones((5, 1)), r"column, so pass b\[..., 0\]"),
        (np.ones((5, 3)), "pass b.mT"),
        (np.ones(4), "one value for each row"),
    ):
        with pytest.raises(ValueError, match=fix):
            lstsq(a, b)
    with pytest.raises(ValueError, match=r"a\[:, None\]"):
        lstsq(a[:, 0], a[:, 0])
    with pytest.raises(ValueError, match="must be one of 'auto', 'qr'"):
        lstsq(a, a[:, 0], method="lu")
    with pytest.raises(ValueError, match="ridge is -1"):
        lstsq(a, a[:, 0], ridge=-1)
    with pytest.raises(TypeError, match="b is missing"):
        lstsq(a)


def test_a_constant_target_has_standard_errors_of_zero_with_finite_gradients():
    a = np.random.default_rng(0).standard_normal((30, 2), np.float32)

    def errors(b):
        return lstsq(a, b, method="qr", intercept=True).stderr().sum()

    total, gradient = jax.jit(jax.value_and_grad(errors))(np.ones(30, np.float32))
    assert total == 0
    assert np.isfinite(gradient).all()
