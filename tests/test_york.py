"""Lines with errors in both coordinates."""

import jax
import numpy as np
import pytest

from jaxfit import Status, fit_line, fit_york, lstsq
from tests.support import assert_close, assert_covariance_matches_scatter, derivative

COUNT, ROWS = 3000, 12
RNG = np.random.default_rng(0)
POINTS = np.linspace([0, 1], [10, 6], ROWS) + 0.5 * RNG.standard_normal((ROWS, 2))
SIGMA, RHO = RNG.uniform(0.05, 0.3, (ROWS, 2)), RNG.uniform(-0.9, 0.9, ROWS)


def york(points, sigma, rho=0.0):
    """In float64, and at one shape."""
    args = (
        np.broadcast_to(np.float64(x), (COUNT, *core))
        for x, core in ((points, (ROWS, 2)), (sigma, (ROWS, 2)), (rho, (ROWS,)))
    )
    return fit_york(next(args), sigma=next(args), correlation=next(args))


def test_pearsons_data(data):
    table = np.loadtxt(data / "small" / "pearson_york.csv", delimiter=",", skiprows=1)
    fit = fit_york(table[:, :2], sigma=table[:, 2:] ** -0.5)
    found = fit.slope, fit.intercept, *np.sqrt(np.diag(fit.slope_intercept_covariance())), fit.mswd
    np.testing.assert_allclose(
        found, [-0.480533407, 5.479910224, 0.057985009, 0.294970735, 1.483294149], rtol=0, atol=1e-9
    )


@pytest.mark.optimised
def test_special_cases_are_known_fits():
    x, y = POINTS.T
    assert_close(york(POINTS, [2, 1]).slope[0], fit_line(POINTS / [2, 1]).slope / 2, 1e-13)
    fit, line = york(POINTS, SIGMA * [0, 1])[0], lstsq(x[:, None], y, SIGMA[:, 1] ** -2, intercept=True)
    assert_close(
        (fit.slope, fit.slope_intercept_covariance()),
        (line.coef[0], line.covariance(absolute_sigma=True)),
        1e-12,
    )
    assert_close(york(POINTS, [1, 0]).slope[0], 1 / np.polyfit(y, x, 1)[0], 1e-13)
    # Errors along (1, 1) leave x - y exact.
    assert_close(york(POINTS, 1, 1).slope[0], (gain := np.polyfit(x - y, y, 1)[0]) / (1 + gain), 1e-12)


def test_the_line_follows_any_linear_map_of_the_points():
    angle = np.linspace(0, np.pi, COUNT) + york(POINTS, SIGMA, RHO).theta[0]  # It starts and ends vertical.
    maps = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
    maps[1::2] *= [[1e9], [1e-9]]
    covariance = SIGMA[:, :, None] * SIGMA[:, None] * np.where(np.eye(2), 1, RHO[:, None, None])
    covariance = maps[:, None] @ covariance @ maps[:, None].mT
    sigma = np.sqrt(np.diagonal(covariance, 0, -2, -1))
    fit = york(POINTS @ maps.mT, sigma, covariance[..., 0, 1] / sigma.prod(-1))
    first = york(POINTS, SIGMA, RHO)
    assert fit.ok.all()
    assert_close(
        (fit.mswd, np.linalg.solve(maps, fit.centroid[..., None])[..., 0]),
        (first.mswd, first.centroid),
        1e-11,
    )


def test_the_covariance_matches_the_scatter():
    u, v = np.random.default_rng(1).standard_normal((2, COUNT, ROWS))
    fit = york(
        np.linspace([0, 1], [10, 6], ROWS) + SIGMA * np.stack([u, RHO * u + np.sqrt(1 - RHO**2) * v], -1),
        SIGMA,
        RHO,
    )
    assert abs(fit.mswd.mean() - 1) < 0.03
    assert_covariance_matches_scatter(np.column_stack([fit.r, fit.theta]), fit.covariance())


def test_the_least_of_several_minima_is_found():
    rng = np.random.default_rng(2)
    points, sigma = rng.standard_normal((COUNT, ROWS, 2)), 10 ** rng.uniform(-0.7, 0.7, (COUNT, ROWS, 2))
    angle = np.linspace(0, np.pi, 360)
    normals = np.array([np.cos(angle), np.sin(angle)])
    w, e = 1 / (sigma**2 @ normals**2), points @ normals
    least = ((w * e * e).sum(1) - (w * e).sum(1) ** 2 / w.sum(1)).min(-1)
    excess = york(points, sigma).mswd * (ROWS - 2) / least - 1
    assert (excess < 1e-9).mean() > 0.99  # These points show no line at all, and some minima nearly tie.
    assert excess.max() < 0.1


def test_exact_lines_and_bad_errors():
    points = np.tile(POINTS, (COUNT, 1, 1))
    sigma = np.tile(SIGMA, (COUNT, 1, 1))
    rho = np.tile(RHO, (COUNT, 1))
    points[0, :, 0], points[1, :, 1], points[2, :, 1] = 3, 4, 2 * POINTS[:, 0]
    sigma[3, 0, 0], sigma[4, 0], sigma[5, 0, 1], rho[6, 0] = -1, 0, np.nan, 1.1
    fit = york(points, sigma, rho)[:7]
    assert fit.status.tolist() == [Status.OK] * 3 + [Status.INVALID] * 4
    assert_close(
        (fit.r[:3], fit.theta[:3]), (np.array([3, 4, 0]), np.array([0, np.pi / 2, np.arctan2(1, -2)])), 1e-14
    )
    with pytest.raises(ValueError, match=r"sigma has shape \(12,\), but must broadcast to \(..., 12, 2\)"):
        fit_york(POINTS, sigma=RHO)


def test_a_cloud_that_is_as_round_as_its_errors_is_degenerate():
    angle = np.linspace(0, 2 * np.pi, ROWS, endpoint=False) + 0.3
    ring = np.stack([2 * np.cos(angle), np.sin(angle)], -1) + 100
    sigma = np.resize([[2, 1], [2e-3, 1e-3], [2, 1.1], [1, 1]], (COUNT, 1, 2))
    assert york(ring, sigma).status[:4].tolist() == [Status.DEGENERATE] * 2 + [Status.OK] * 2


def test_gradients_in_the_errors():
    sigma, rho = jax.grad(lambda s, r: fit_york(POINTS, sigma=s, correlation=r).slope, (0, 1))(SIGMA, RHO)
    sigma, rho = np.float64(sigma), np.float64(rho)
    expected = derivative(lambda t: york(POINTS, SIGMA + t * SIGMA * sigma, RHO + t * rho).slope[0])
    assert_close(np.vdot(sigma, SIGMA * sigma) + np.vdot(rho, rho), expected, 1e-6)


def test_fully_correlated_errors_along_the_line():
    rng = np.random.default_rng(3)
    sigma = 10 ** rng.uniform(-2, -0.7, (COUNT, ROWS, 2))
    points = rng.random((COUNT, ROWS, 1)) + sigma * rng.standard_normal((COUNT, ROWS, 1))
    errors, weights = np.subtract(*points.T).T, np.subtract(*sigma.T).T ** -2
    at_truth = (weights * (errors - np.average(errors, 1, weights, keepdims=True)) ** 2).sum(1)
    assert (york(points, sigma, 1).mswd * (ROWS - 2) <= at_truth + 4).mean() > 0.995
