"""The line: its laws, its accuracy and its conventions."""

from functools import partial

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxfit import Status, fit_line, line_mse
from tests.support import assert_close, cloud, derivative, principal_axes

seeds = st.integers(0, 2**32 - 1)
angles = st.floats(-7, 7)


def weighted_cloud(seed):
    rng = np.random.default_rng(seed)
    return cloud(rng, (12,), (2, 0.5)), rng.uniform(0.1, 3, 12)


@given(seeds, st.floats(-5, 5), angles)
def test_the_loss_is_the_mean_squared_distance_and_the_formula(seed, r, theta):
    points, weights = weighted_cloud(seed)
    normal, mean = np.array([np.cos(theta), np.sin(theta)]), np.average(points, 0, weights)
    (xx, xy), (_, yy) = np.cov(points.T, aweights=weights, bias=True)
    d1, d2, d3 = (xx + yy) / 2, (xx - yy) / 2, xy
    formula = d1 + np.hypot(d2, d3) * np.cos(2 * theta - np.arctan2(d3, d2)) + (r - mean @ normal) ** 2
    loss = line_mse(r, theta, points, weights)
    assert_close(loss, np.average((points @ normal - r) ** 2, weights=weights), 1e-13)
    assert_close(loss, formula, 1e-12)
    assert_close(line_mse(-r, theta + np.pi, points, weights), loss, 1e-12)
    assert_close(fit_line(points, weights).mse, d1 - np.hypot(d2, d3), 1e-12)


@given(seeds)
def test_the_gradient_of_the_loss_vanishes_at_the_fit(seed):
    points, weights = weighted_cloud(seed)
    with jax.enable_x64(True):
        fit = fit_line(points, weights)
        assert np.abs(jax.grad(line_mse, (0, 1))(fit.r, fit.theta, points, weights)).max() < 1e-13


@given(seeds, angles)
def test_the_line_moves_rigidly_with_its_points(seed, angle):
    points, weights = weighted_cloud(seed)
    turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    shift = np.array([3, -8])
    fit, moved = fit_line(points, weights), fit_line(points @ turn + shift, weights)
    assert_close(moved.mse, fit.mse, 1e-13)
    assert_close(moved.project(points @ turn + shift), fit.project(points) @ turn + shift, 1e-13)
    assert_close(
        moved.residuals(points), points @ [np.cos(moved.theta), np.sin(moved.theta)] - moved.r, 1e-13
    )


def test_the_loss_is_differentiable_in_every_argument():
    args = (np.float32(0.5), np.float32(1), *(x.astype(np.float32) for x in weighted_cloud(0)))

    def plain(r, theta, points, weights):
        return jnp.average((points @ jnp.array([jnp.cos(theta), jnp.sin(theta)]) - r) ** 2, weights=weights)

    every = (0, 1, 2, 3)
    assert_close(
        jax.jit(jax.hessian(line_mse, every))(*args), jax.jit(jax.hessian(plain, every))(*args), 1e-5
    )


def test_the_loss_of_a_bad_set_is_nan_with_zero_gradient():
    points = np.float32([[[0, 0], [1, 1]], [[0, 0], [np.nan, 1]], [[0, 0], [1, 1]]])
    weights = np.float32([[1, 1], [1, 1], [0, 0]])
    np.testing.assert_array_equal(line_mse(0, 0, points, weights), [0.5, np.nan, np.nan])
    assert jax.grad(lambda r: line_mse(r, 0, points, weights).sum())(0.0) == -1


@pytest.mark.parametrize(
    ("shape", "weighted"),
    [((40_000, 8), False), ((40_000, 8), True), ((200, 300), False), ((3, 200_001), True)],
)
@pytest.mark.optimised
def test_float32_lines_30000_times_longer_than_thick(shape, weighted):
    rng = np.random.default_rng(0)
    points = cloud(rng, shape, (1, 1), offset=0)
    _, variances, axes = principal_axes(points)
    standard = (points - points.mean(1, keepdims=True)) @ axes.mT / np.sqrt(variances[:, None])
    points = (standard * [3e4, 1] @ axes + 1e5 * rng.standard_normal((shape[0], 1, 2))).astype(np.float32)
    weights = np.float32(rng.uniform(0.5, 1, shape) * (np.arange(shape[1]) > 0)) if weighted else None
    fit, (mean, variances, axes) = fit_line(points, weights), principal_axes(points, weights)
    assert_close((fit.normal, fit.centroid), (axes[:, 1], mean), 5e-7)
    np.testing.assert_allclose(fit.mse, variances[:, 1], rtol=1e-5)
    assert_close(fit.residuals(points), ((points - mean[:, None]) @ axes[:, 1, :, None])[..., 0], 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_sets_whose_sampled_rows_are_padding_or_outliers_go_again(dtype):
    rng = np.random.default_rng(1)
    points = cloud(rng, (3, 100, 10), (100, 0.1), offset=1e6).astype(dtype)
    weights = np.ones((100, 10), dtype)
    weights[::3, ::3], weights[1::7, ::3] = 0, 1e-30
    points[:, 1::7, ::3] = 3e7
    points[:, weights == 0] = np.nan
    variances = principal_axes(np.nan_to_num(points), np.broadcast_to(weights, (3, 100, 10)))[1]
    np.testing.assert_allclose(fit_line(points, weights).mse, variances[..., 1], rtol=1e-6)


@pytest.mark.optimised
def test_a_float64_line_is_as_accurate_as_an_svd():
    points = cloud(np.random.default_rng(0), (30,), (1, 1e-11))
    with mpmath.workdps(60):
        exact = mpmath.matrix(points.tolist())
        centred = exact - mpmath.ones(30, 30) * exact / 30
        expected = float(min(mpmath.eigsy(centred.T * centred / 30, eigvals_only=True)))
    assert_close(fit_line(points).mse, expected, 3e-5)


@pytest.mark.optimised
def test_a_vertical_line_turned_a_degree_at_a_time():
    theta = np.radians(np.arange(360))
    normal = np.stack([np.cos(theta), np.sin(theta)], -1)
    along = np.stack([-np.sin(theta), np.cos(theta)], -1)
    points = (3 * normal[:, None] + np.arange(10)[:, None] * along[:, None]).astype(np.float32)
    fit = fit_line(points)
    assert (fit[0].r, fit[0].theta, fit[0].mse, fit[0].slope) == (3, 0, 0, np.inf)
    assert fit.ok.all()
    assert (np.asarray(fit.theta, float) < np.pi).all()
    assert (fit.theta >= 0).all()
    assert_close(fit.r[:, None] * fit.normal, 3 * normal, 5e-7)
    assert_close(fit.normal, np.stack([np.cos(fit.theta), np.sin(fit.theta)], -1), 3e-7)


@pytest.mark.optimised
def test_an_angle_that_rounds_to_pi_wraps_to_zero():
    points = np.float32([[1, 0], [1 + 2**-20, 1000]])
    fit = fit_line(points)
    assert (fit.theta, fit.r, fit.normal.tolist(), fit.slope) == (0, 1, [1, 0], 1000 * 2**20)
    assert fit.residuals(np.float32([[2, 0]])) == 1


def test_unix_times_with_x64_off():
    i = np.arange(100)
    assert_close(fit_line(np.stack([1_700_000_000 + i, 2 * i + 3], -1)).slope, 2, 1e-14)


def test_half_precision_a_mask_and_a_data_frame():
    points = jnp.asarray(weighted_cloud(0)[0] * 1000, jnp.bfloat16)
    fit = fit_line(points, np.arange(12) < 10)
    expected = fit_line(pd.DataFrame(np.asarray(points[:10], float)))
    assert (fit.mse.dtype, expected.mse.dtype) == (np.float32, np.float64)
    assert_close((fit.r, fit.theta, fit.mse), (expected.r, expected.theta, expected.mse), 1e-7)


def test_round_clouds_are_degenerate():
    angle = np.linspace(0, 2 * np.pi, 7, endpoint=False) + 0.3
    circle = np.stack([np.cos(angle), np.sin(angle)], -1)
    for dtype in np.float32, float:
        fit = fit_line(np.array([circle, circle + 100, circle * [1, 1.001]], dtype))
        assert fit.status.tolist() == [Status.DEGENERATE, Status.DEGENERATE, Status.OK]
        assert_close(fit.mse, np.full(3, 0.5), 1e-5)


def test_an_empty_set_between_two_good_ones_with_shared_weights():
    x = np.arange(6, dtype=np.float32)
    points = np.tile(np.stack([x, 2 * x + 1], -1), (3, 1, 1))
    points[:, 2, 1] = np.nan

    def fit(logits):
        return fit_line(points, jnp.exp(logits)[None] * np.float32([[1], [0], [1]]) * np.float32([x != 2]))

    assert fit(x).status.tolist() == [Status.OK, Status.EMPTY, Status.OK]
    assert_close((fit(x).slope[::2], fit(x).intercept[::2]), (np.full(2, 2), np.ones(2)), 1e-7)
    assert np.abs(jax.grad(lambda logits: fit(logits).filled(0.0).slope.sum())(x)).max() < 1e-6


@pytest.mark.parametrize("noise", [0.02, 0.4])
@pytest.mark.optimised
def test_the_covariance_matches_the_scatter(noise):
    rng = np.random.default_rng(0)
    t, sigma = np.linspace(-2, 2, 200), noise * np.full(200, 1.0)
    truth = np.stack([4 + 0.8 * t, 1 + 0.6 * t], -1)
    fit = fit_line(truth + sigma[:, None] * rng.standard_normal((20_000, 200, 2)), sigma**-2)
    for absolute_sigma in True, False:
        polar = fit.covariance(absolute_sigma=absolute_sigma).mean(0)
        np.testing.assert_allclose(polar, np.cov(fit.r, fit.theta), rtol=0.04)
    np.testing.assert_allclose(
        fit.slope_intercept_covariance().mean(0), np.cov(fit.slope, fit.intercept), rtol=0.04
    )


def test_two_points_leave_no_residual_to_give_the_noise():
    fit = fit_line([[0, 0], [2, 0]])
    assert np.isnan(fit.covariance()).all()
    assert_close(fit.stderr(absolute_sigma=True)[1], 0.5**0.5, 1e-15)


def test_a_pandas_table_of_mixed_and_nullable_columns():
    table = pd.DataFrame({"x": [0, 2, None], "flag": [False, True, True]}).convert_dtypes()
    assert_close(fit_line(table, table.x.notna()).slope, 0.5, 1e-15)


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    points = torch.tensor([[0, 1], [1, 3], [2, 5], [3, 0]], dtype=torch.float64) + 1e9
    assert_close(fit_line(points, torch.tensor([True, True, True, False])).slope, 2, 1e-15)


def test_a_third_derivative():
    points, direction = cloud(np.random.default_rng(0), (2, 9), (2, 0.5))

    def theta(t):
        return fit_line(points + t * direction).theta

    with jax.enable_x64(True):
        third = jax.jit(jax.jacfwd(jax.jacfwd(jax.grad(theta))))(0.0)
    slopes = partial(derivative, step=1e-2)
    assert_close(third, slopes(lambda r: slopes(lambda s: slopes(lambda t: theta(r + s + t)))), 1e-7)


def test_bad_shapes_name_the_fix():
    with pytest.raises(ValueError, match=r"\(2, 9\).*pass points.mT"):
        fit_line(np.zeros((2, 9)))
    with pytest.raises(ValueError, match="stack the coordinates"):
        fit_line(np.zeros(9))
    with pytest.raises(ValueError, match=r"must be \(..., n, 2\)"):
        fit_line(np.eye(2)).distances(np.zeros((5, 3)))
    with pytest.raises(TypeError, match="masked array"):
        fit_line(np.ma.masked_invalid([[0, np.nan]]))
