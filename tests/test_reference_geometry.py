"""Geometric fits against published answers and real scans."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from jaxfit import fit_circle, fit_cylinder, fit_ellipse, fit_line, fit_plane, fit_sphere, fit_subspace
from tests.support import assert_close, principal_axes


def nist_pairs(data, kind):
    """The point sets of one kind, padded into a batch with their mask, and their answers."""
    paths = sorted((data / "nist_geometry" / kind).glob("*.ds"))
    sets = [np.loadtxt(path, skiprows=1) for path in paths]
    longest = max(map(len, sets))
    points = np.array([np.pad(x, ((0, longest - len(x)), (0, 0)), constant_values=np.nan) for x in sets])
    answers = np.array([path.with_suffix(".fit").read_text().split() for path in paths], float)
    return points, np.isfinite(points[..., 0]), answers


def in_their_plane(points, *vectors):
    """Drop the one coordinate that is constant in each set."""
    keep = np.sort(np.argsort(np.nanstd(points, 1))[:, 1:])
    return np.take_along_axis(points, keep[:, None], 2), *(np.take_along_axis(v, keep, 1) for v in vectors)


def assert_parallel(actual, expected, tolerance):
    expected = expected / np.linalg.norm(expected, axis=-1, keepdims=True)
    assert_close(actual * np.sign((actual * expected).sum(-1, keepdims=True)), expected, tolerance)


@pytest.mark.parametrize("kind", ["Line2d", "Line3d", "Plane"])
@pytest.mark.optimised
def test_nist_lines_and_planes(data, kind):
    points, mask, answers = nist_pairs(data, kind)
    point, vector = answers[:, :3], answers[:, 3:]
    if kind == "Line2d":
        points, point, vector = in_their_plane(points, point, vector)
        fit = fit_line(points, mask)
        found = fit.direction
    elif kind == "Line3d":
        fit = fit_subspace(points, mask, dim=1)
        found = fit.basis[:, 0]
    else:
        fit = fit_plane(points, mask)
        found = fit.normal
    assert fit.ok.all()
    assert_parallel(found, vector, 1e-12)
    assert fit.distances(point[:, None]).max() < 1e-12


def test_normals_of_a_lidar_tile_in_survey_coordinates(data):
    cloud = np.loadtxt(data / "scans" / "nebraska_lidar.xyzc")[:, :3]
    patches = cloud[KDTree(cloud).query(cloud, 16)[1]]
    fit, (_, variances, axes) = fit_plane(patches), principal_axes(patches)
    assert fit.ok.all()
    assert_parallel(fit.normal, axes[:, 2], 1e-11)
    assert_close(fit.variances, variances, 1e-13)


def test_nist_circles(data):
    points, mask, answers = nist_pairs(data, "Circle2d")
    points, center = in_their_plane(points, answers[:, :3])
    fit = fit_circle(points, mask)
    assert fit.ok.all()
    np.testing.assert_allclose(
        np.column_stack([fit.center, 2 * fit.radius]), np.column_stack([center, answers[:, 6]]), 0, 1e-10
    )


def test_nist_spheres(data):
    points, mask, answers = nist_pairs(data, "Sphere")
    fit = fit_sphere(points, mask)
    assert fit.ok.all()
    np.testing.assert_allclose(np.column_stack([fit.center, 2 * fit.radius]), answers, 0, 1e-10)


def test_nist_cylinders(data):
    points, mask, answers = nist_pairs(data, "Cylinder")
    fit = fit_cylinder(points, mask)
    assert fit.ok.all()
    assert_parallel(fit.axis, answers[:, 3:6], 1e-10)
    np.testing.assert_allclose(2 * fit.radius, answers[:, 6], 0, 1e-10)
    assert np.abs(np.cross(answers[:, :3] - fit.point, fit.axis)).max() < 1e-10


def test_ganders_ellipse(data):
    fit = fit_ellipse(np.loadtxt(data / "small" / "ellipse8.csv", delimiter=",", skiprows=1))
    assert fit.ok
    np.testing.assert_allclose(
        [*fit.center, *fit.semi_axes, fit.angle], [2.699612, 3.815956, 6.518723, 3.031886, 0.359624], 0, 1e-6
    )
    assert abs(8 * fit.mse - 1.37330554) < 1e-8
