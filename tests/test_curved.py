"""Circles, spheres, ellipses and cylinders."""

import jax
import numpy as np
import pytest
from scipy import linalg, optimize

from jaxfit import Status, fit_circle, fit_cylinder, fit_ellipse, fit_sphere
from tests.support import assert_close, assert_covariance_matches_scatter, derivative, rotation

pytestmark = pytest.mark.optimised
COUNT, ROWS = 2000, 40  # One shape, and so one compilation, for each fit.


def with_noise(exact, sigma, seed=0):
    return np.float32(exact + sigma * np.random.default_rng(seed).standard_normal((COUNT, *exact.shape[-2:])))


def arc(span, a=1.0, b=1.0):
    angle = np.linspace(0, span, ROWS)
    return np.stack([a * np.cos(angle), b * np.sin(angle)], -1)


def batch_of(*sets):
    """The sets, each repeated to the common length, and then the whole repeated to the common count."""
    return np.resize(
        np.float32([np.resize(x, (ROWS, np.shape(x)[-1])) for x in sets]),
        (COUNT, ROWS, np.shape(sets[0])[-1]),
    )


def polished(errors, start):
    return optimize.least_squares(errors, np.float64(start), "3-point", ftol=None, xtol=1e-15, gtol=1e-15).x


def test_circles_are_minima_with_honest_covariance():
    points = with_noise(arc(2) + 5, 0.01)
    fit = fit_circle(points)
    found = np.column_stack([fit.center, fit.radius])
    assert_close(
        found[0], polished(lambda p: np.linalg.norm(points[0] - p[:2], axis=-1) - p[2], [5, 5, 1]), 1e-7
    )
    assert_covariance_matches_scatter(found, fit.covariance())
    assert_close(
        np.linalg.norm(fit.project(points) - fit.center[:, None], axis=-1),
        np.tile(fit.radius, (ROWS, 1)).T,
        2e-6,
    )
    assert_close(fit_circle(points, start=fit[0]).radius, fit.radius, 2e-7)


def test_the_algebraic_circle_is_taubins_and_has_little_bias():
    points = with_noise(arc(1.2), 0.02)
    fit, (x, y) = fit_circle(points, method="algebraic"), np.float64(points[0]).T
    gradients = np.array([[2 * x, 1 + 0 * x, 0 * x], [2 * y, 0 * x, 1 + 0 * x]])
    a, *b = linalg.eigh(np.cov([x * x + y * y, x, y]), (gradients @ gradients.mT).sum(0))[1][:, 0]
    assert_close(fit.center[0], -np.array(b) / (2 * a), 1e-6)
    assert abs(np.median(fit.radius) - 1) < 0.01  # Kasa's simpler fit gives 0.89.


def test_the_status_of_circles_that_the_points_do_not_bound():
    along = np.arange(ROWS)[:, None]
    line, zigzag = along * [0.1, 0.3] + 50, np.hstack([along, 0 * along])
    cross = np.array([[1, 0], [0, 1], [-1, 0], [0, -1], [0, 0]])
    points = batch_of(line, zigzag, [[0, 0], [1, 1]], [[0, 0], [1, 1], [2, 0]], arc(0.01) - [1, 0], cross)
    fit = fit_circle(points)[:6]
    assert fit.status.tolist() == [Status.NOT_CONVERGED] * 2 + [Status.DEGENERATE] + [Status.OK] * 3
    assert fit.distances(points[:6])[:5].max() < 1e-5
    assert_close(fit.radius[3:5], np.ones(2), 1e-5)
    # The cross's own centre is a stationary point of the cost, and no minimum.
    assert fit.mse[5] < 0.95 * np.linalg.norm(cross, axis=-1).var()


def test_spheres_in_survey_coordinates():
    order = 4
    directions = np.random.default_rng(0).standard_normal((ROWS, order)) + 1
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    fit = fit_sphere(4e6 + np.float64(with_noise(3 * directions, 0.01)))
    assert fit.ok.all()
    found = np.column_stack([fit.center - 4e6, fit.radius])
    assert np.abs(found.mean(0) - ([0] * order + [3])).max() < 2e-3
    assert_covariance_matches_scatter(found, fit.covariance())


@pytest.mark.parametrize("method", ["geometric", "algebraic"])
def test_ellipses_have_honest_covariance(method):
    turn = np.array([[np.cos(2), np.sin(2)], [-np.sin(2), np.cos(2)]])
    fit = fit_ellipse(with_noise(arc(4.5, 3, 2) @ turn + [7, 8], 0.02), method=method)
    found = np.column_stack([fit.center, fit.semi_axes, fit.angle])
    assert fit.ok.all()
    assert_close(found.mean(0), np.array([7, 8, 3, 2, 2]), 2e-4)
    assert_covariance_matches_scatter(found, fit.covariance(), 0.1 if method == "geometric" else 0.15)


def test_the_distance_from_an_ellipse_is_the_least():
    fit = fit_ellipse(
        batch_of(arc(6, 5, 1), arc(6), arc(2, 1, 1) * [1, 0], np.hstack([t := arc(1.2)[:, :1], 1 / t]))
    )
    assert fit.status[:4].tolist() == [Status.OK, Status.OK, Status.DEGENERATE, Status.NOT_CONVERGED]
    special = [[0, 0], [1, 0], [4.8, 0], [4.8, 1e-9], [4.81, 0], [0, 0.5], [900, 1], [-5, 0]]
    points = np.vstack([special, np.random.default_rng(0).uniform(-6, 6, (100, 2)) * [1, 0.3]])
    angle = np.linspace(0, 2 * np.pi, 100_001)
    least = np.hypot(points[:, :1] - 5 * np.cos(angle), points[:, 1:] - np.sin(angle)).min(1)
    inside = (points**2 / [25, 1]).sum(1) < 1
    np.testing.assert_allclose(fit[0].residuals(points), np.where(inside, -least, least), atol=3e-6)
    assert np.abs((fit[0].project(points) ** 2 / [25, 1]).sum(1) - 1).max() < 1e-6


@pytest.mark.optimised(False)
def test_third_derivatives_of_the_distance_from_an_ellipse():
    """The second derivatives of the fit rest on them."""
    fit, point = fit_ellipse(batch_of(arc(6, 5, 1)))[0], np.array([[3, 2.0]])
    with jax.enable_x64(True):
        second = jax.jit(jax.jacfwd(jax.jacfwd(lambda t: fit.residuals(point + t))))
        assert_close(jax.jit(jax.jacfwd(second))(0.0), derivative(second), 1e-8)


@pytest.mark.optimised(False)
def test_the_gradient_of_an_algebraic_circle():
    def size(points):
        weights = np.linspace(1, 2, ROWS, dtype=np.float32)
        return fit_circle(points, weights, method="algebraic").radius

    points = with_noise(arc(4.5, 3, 2), 0.1)
    direction = with_noise(0 * points[0], 1, seed=1)[0]
    expected = derivative(lambda t: size(np.float64(points[0]) + t * np.float64(direction)), 1e-4)
    assert_close(np.vdot(jax.grad(size)(points[0]), direction), expected, 1e-6)


def test_cylinders_of_any_proportion_and_arc_are_found():
    rng = np.random.default_rng(0)
    height, span = 10 ** rng.uniform(-1, 2, (COUNT, 1)), rng.uniform(1, 2 * np.pi, (COUNT, 1))
    height[:300] = 6**0.5  # The points' covariance is then round, and shows no axis.
    angle, along = span * rng.random((COUNT, ROWS)), height * rng.random((COUNT, ROWS))
    angle += rng.integers(2, size=(COUNT, 1)) * along / height  # An oblique patch.
    turns = np.array([rotation(rng, 3) for _ in range(COUNT)])
    local = np.float64(with_noise(np.stack([np.cos(angle), np.sin(angle), along], -1), 0.005))
    fit = fit_cylinder(np.float32(local @ turns))
    assert fit.ok.all()
    assert (fit.mse <= ((np.linalg.norm(local[..., :2], axis=-1) - 1) ** 2).mean(-1) * 1.001).all()


def test_cylinders_have_honest_covariance():
    exact = np.column_stack([arc(4), np.random.default_rng(0).uniform(0, 3, ROWS)]) @ rotation(
        np.random.default_rng(1), 3
    )
    points = with_noise(exact, 0.01)
    fit = fit_cylinder(points)
    offsets = np.float64(fit.point) - points.mean(1)
    assert np.abs((offsets * fit.axis).sum(-1)).max() < 1e-6
    # The covariance counts what moves the cylinder, and not the sliding of its point along the axis.
    point = (
        fit.point
        - ((fit.point - exact.mean(0, np.float32)[None]) * fit.axis).sum(-1, keepdims=True) * fit.axis
    )
    assert_covariance_matches_scatter(np.column_stack([point, fit.axis, fit.radius]), fit.covariance())
    assert_close(fit_cylinder(points, start=fit[0]).radius, fit.radius, 2e-7)


def test_a_flat_patch_is_no_cylinder():
    patch = np.random.default_rng(0).random((ROWS, 3)) * [1, 1, 0]
    ring = np.column_stack([arc(6), np.zeros(ROWS)])
    assert not fit_cylinder(batch_of(patch, ring, patch * [1, 0, 0], patch[:4] + np.eye(4, 3))).ok.any()


def test_bad_starts():
    circle = jax.eval_shape(fit_circle, arc(3))
    with pytest.raises(TypeError, match="must be a CylinderFit"):
        fit_cylinder(np.ones((9, 3)), start=circle)
    with pytest.raises(ValueError, match="3 dimensions"):
        fit_sphere(np.ones((9, 3)), start=circle)
