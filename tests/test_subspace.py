"""Planes and subspaces."""

import itertools

import jax
import mpmath
import numpy as np
import pytest

from jaxfit import Status, fit_line, fit_plane, fit_subspace
from tests.support import assert_close, cloud, derivative, principal_axes, rotation

SQUARE = np.float32([[1, 1, 0], [1, -1, 0], [-1, 1, 0], [-1, -1, 0]])


def grid(rows, columns):
    return np.array(list(itertools.product(range(rows), range(columns))), float)


@pytest.mark.parametrize(
    ("shape", "order", "dim", "dtype"),
    [
        ((70_000, 5), 3, 2, float),
        ((9, 40), 4, 1, np.float32),
        ((2, 30_000), 24, 3, np.float32),
        ((3, 20), 60, 5, float),
    ],
)
def test_against_a_float64_svd(shape, order, dim, dtype):
    rng, tolerance = np.random.default_rng(0), 1e-12 if dtype is float else 5e-7
    points, weights = cloud(rng, shape, 0.6 ** np.arange(order), 100).astype(dtype), rng.uniform(0, 1, shape)
    fit, (mean, variances, axes) = fit_subspace(points, weights, dim=dim), principal_axes(points, weights)
    assert fit.ok.all()
    assert_close((fit.centroid, fit.mse), (mean, variances[:, dim:].sum(-1)), tolerance)
    assert_close(fit.variances[:, : variances.shape[-1]], variances, tolerance)
    assert_close(fit.basis, axes[:, :dim], 100 * tolerance if dtype is float else tolerance)


@pytest.mark.parametrize(
    "deviations",
    [(1, 1, 1e-3), (1, 1 + 1e-6, 0.999), (1, 1e-2, 1e-4), (1, 0.5, 0), (1, 0.2), (1, 1, 1, 1, 0.1)],
)
def test_float32_normals(deviations):
    rng, order = np.random.default_rng(0), len(deviations)
    standard = np.linalg.qr(
        np.concatenate([np.ones((500, 20, 1)), rng.standard_normal((500, 20, order))], -1)
    )[0]
    points = (
        standard[..., 1:] * deviations @ np.linalg.qr(rng.standard_normal((500, order, order)))[0]
    ).astype(np.float32)
    fit, (mean, _, axes) = fit_plane(points), principal_axes(points)
    assert fit.ok.all()
    assert_close(fit.normal, axes[:, -1], 5e-7)
    np.testing.assert_allclose(fit.offset, (mean * axes[:, -1]).sum(-1), atol=1e-12)


@pytest.mark.parametrize(
    "deviations", [(1, 1e-6, 1e-11), (1, 1e-9, 1e-12), (1, 1, 1e-11), (1, 1e-3, 1e-9, 1e-12)]
)
def test_float64_is_as_accurate_as_an_svd(deviations):
    points = cloud(np.random.default_rng(0), (20,), deviations)
    with mpmath.workdps(60):
        exact = mpmath.matrix(points.tolist())
        centred = exact - mpmath.ones(20, 20) * exact / 20
        values, vectors = mpmath.eigsy(centred.T * centred / 20)
    expected = np.sqrt(np.array(values.tolist(), float)[::-1, 0])
    normal = np.array(vectors.tolist(), float)[:, 0]
    fit = fit_plane(points)
    assert fit.ok
    assert_close(np.sqrt(fit.variances), expected, 1e-15)
    assert_close(fit.normal, normal * np.sign(normal[-1]), 1e-15 / deviations[-2])


def test_in_the_plane_all_three_fits_agree():
    points = cloud(np.random.default_rng(0), (20,), (2, 0.5))
    line, plane, subspace = fit_line(points), fit_plane(points), fit_subspace(points, dim=1)
    assert_close(
        (plane.normal, plane.offset, subspace.basis[0]), (line.normal, line.r, line.direction), 1e-15
    )
    assert_close((plane.stderr()[-1], np.hypot(*subspace.stderr()[:2])), tuple(line.stderr()), 1e-14)


def test_tied_eigenvalues_have_the_true_derivative():
    jacobian = jax.jacrev(lambda points: fit_plane(points).normal[0])(SQUARE)
    np.testing.assert_array_equal(jacobian[:, 2], [-0.25, -0.25, 0.25, 0.25])


def test_second_derivatives_at_a_tie_and_near_one():
    rng = np.random.default_rng(0)
    bumpy = np.vstack([SQUARE, [[0, 0, 0.25], [0, 0, -0.25]]])
    points = np.float32([bumpy, bumpy @ rotation(rng, 3)])
    direction = rng.standard_normal(points.shape, np.float32)

    def outputs(points):
        plane = fit_plane(points)
        return plane.normal, plane.mse, plane.covariance(), fit_subspace(points, dim=2).project(points)

    expected = derivative(
        lambda s: derivative(lambda t: outputs(points.astype(float) + (s + t) * direction.astype(float)))
    )
    actual = jax.jit(jax.jacfwd(jax.jacfwd(lambda t: outputs(points + t * direction))))(np.float32(0))
    assert_close(actual, expected, 2e-6)


def test_far_from_the_origin():
    x, y = grid(9, 9).T / 2
    fit = fit_plane((np.stack([x, y, x / 2], -1) + np.array([500_000, 4_000_000, 100])).astype(np.float32))
    assert fit.ok
    assert_close(fit.normal, np.array([-1, 0, 2]) / 5**0.5, 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_flat_along_an_axis(dtype):
    shapes = grid(4, 4), grid(2, 8), grid(2, 8) @ rotation(np.random.default_rng(0), 2)
    fit = fit_plane(np.array([[np.insert(flat, axis, 0, 1) for axis in range(3)] for flat in shapes], dtype))
    assert fit.ok.all()
    assert_close(fit.normal, np.broadcast_to(np.eye(3), (3, 3, 3)), 1e-15)
    assert np.abs(fit.mse).max() < 1e-30


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_rounding_error_does_not_choose_the_sign_of_a_wall(dtype):
    rng = np.random.default_rng(0)
    u, z = rng.integers(-1000, 1000, (2, 200, 20)) * np.array([1, 0.25])[:, None, None]
    fit = fit_plane(np.stack([3 * u, 4 * u + 7, z + u], -1).astype(dtype))
    assert_close(fit.normal, np.tile([-0.8, 0.6, 0], (200, 1)), 1e-7)


def test_toward_turns_the_normal():
    fit = fit_plane(SQUARE + np.float32([[0, 0, 2]]), toward=[[0, 1, -1], [0, 0, 1], [0, 0, np.nan]])
    np.testing.assert_array_equal(fit.offset, [-2, 2, np.nan])
    assert fit.status[2] == Status.INVALID


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_collinear_points_fix_a_line_but_no_plane(dtype):
    rng = np.random.default_rng(0)
    points = np.array([cloud(rng, (50, 10), (1, 0, 0), offset) for offset in (0, 1000)], dtype)
    assert (fit_plane(points).status == Status.DEGENERATE.value).all()
    assert fit_subspace(points, dim=1).ok.all()


def test_a_subspace_of_full_dimension_is_a_pca():
    points = cloud(np.random.default_rng(0), (20,), (3, 2, 1))
    fit = fit_subspace(points, dim=3)
    assert (fit.ok, fit.mse) == (True, 0)
    assert_close(fit.basis, principal_axes(points)[2], 1e-14)


def test_covariances_match_the_scatter():
    rng = np.random.default_rng(0)
    flat = np.insert(grid(8, 5), 2, 0, 1)
    turn, noise = rotation(rng, 3), 0.05 * rng.standard_normal((20_000, 40, 3))
    plane = fit_plane((flat + 5) @ turn + noise)
    assert_close(plane.covariance().mean(0), np.cov(plane.normal.T, plane.offset), 0.03)
    line = fit_subspace(flat * [1, 0, 0] @ turn + noise, dim=1)
    across = line.centroid - (line.centroid @ turn[0])[:, None] * turn[0]
    assert_close(line.covariance().mean(0), np.cov(line.basis[:, 0].T, across.T), 0.03)


@pytest.mark.optimised
def test_every_slot_of_a_large_batch_equals_the_single_fit():
    patch = cloud(np.random.default_rng(0), (4,), (3, 2, 1)).astype(np.float32)
    normals = np.asarray(fit_plane(np.broadcast_to(patch, (1_000_003, 4, 3))).normal)
    assert (normals == np.asarray(fit_plane(patch).normal)).all()


def test_bad_options():
    with pytest.raises(ValueError, match="dim is 4, but must be from 1 to 3"):
        fit_subspace(SQUARE, dim=4)
    with pytest.raises(TypeError, match="Python integer"):
        fit_subspace(SQUARE, dim=1.5)
    with pytest.raises(ValueError, match="toward has shape"):
        fit_plane(SQUARE, toward=[0, 1])
    with pytest.raises(ValueError, match="at least 2"):
        fit_plane(SQUARE[:, :1])


def test_a_hyperplane_that_is_exactly_flat_along_an_axis():
    points = np.random.default_rng(0).standard_normal((20, 5), np.float32) * np.float32([1, 1, 0, 1, 1])
    assert_close(fit_plane(points).normal, np.eye(5)[2], 1e-7)
