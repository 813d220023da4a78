"""Rigid and similarity alignment."""

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from jaxfit import Status, align
from tests.support import assert_close, assert_covariance_matches_scatter, cloud, derivative, rotation


@pytest.mark.parametrize("order", [2, 3, 5])
def test_it_equals_umeyamas_formula_and_never_reflects(order):
    rng = np.random.default_rng(0)
    source = cloud(rng, (300, 9), np.linspace(3, 1, order), offset=1e3)
    target = 2 * source @ np.linalg.qr(rng.standard_normal((300, order, order)))[0] + rng.standard_normal(
        source.shape
    )
    target[::2, :, 0] *= -1
    weights = rng.random((300, 9))
    a, b = (
        x - np.average(x, 1, np.broadcast_to(weights[..., None], x.shape), keepdims=True)
        for x in (source, target)
    )
    u, s, v = np.linalg.svd((weights[..., None] * b).mT @ a)
    signs = np.linalg.det(u @ v)[:, None].round() ** np.eye(order)[-1]
    fit = align(source, target, weights, scale=True)
    assert_close(
        (fit.rotation, fit.scale),
        (u * signs[:, None] @ v, (s * signs).sum(1) / (weights * (a * a).sum(-1)).sum(1)),
        1e-11,
    )
    assert_close(
        fit.apply(source),
        fit.scale[:, None, None] * source @ fit.rotation.mT + fit.translation[:, None],
        1e-14,
    )
    assert_close(fit.mse, np.average(fit.distances(source, target) ** 2, 1, weights), 1e-11)


SQUARE = np.array([[1, 1, 0], [1, -1, 0], [-1, 1, 0], [-1, -1, 0.0]])
TETRAHEDRON = SQUARE + np.outer([1, -1, -1, 1], [0, 0, 1])


def test_planar_and_symmetric_sets_have_exact_gradients():
    source, turn = np.array([SQUARE, TETRAHEDRON]), rotation(np.random.default_rng(0), 3)
    target, direction = source @ turn.T, np.random.default_rng(1).standard_normal((2, 4, 3))
    found, moved = jax.jvp(
        lambda x: align(x, target).rotation, (np.float32(source),), (np.float32(direction),)
    )
    assert_close((found[0], found[1]), (turn, turn), 1e-7)
    assert_close(moved, derivative(lambda t: align(source + t * direction, target).rotation), 1e-6)


def test_undecided_turns_and_tiny_errors():
    line = np.outer(np.arange(4), [0.1, 0.2, 0.3])
    fit = align(np.array([line, TETRAHEDRON]), np.array([line + 1, -TETRAHEDRON]))
    assert fit.status.tolist() == [Status.DEGENERATE] * 2
    assert_close(np.linalg.det(fit.rotation), np.ones(2), 1e-14)
    source = np.array([SQUARE, SQUARE])
    assert_close(align(source, source + 1e-9 * (TETRAHEDRON - SQUARE)).mse, np.full(2, 1e-18), 1e-6)


@pytest.mark.parametrize("scale", [False, True])
def test_the_covariance_matches_the_scatter(scale):
    rng = np.random.default_rng(0)
    source, turn = cloud(rng, (10,), (3, 1, 0.5), offset=3), rotation(rng, 3)
    fit = align(
        source, (1 + 4 * scale) * source @ turn.T + 0.01 * rng.standard_normal((3000, 10, 3)), scale=scale
    )
    found = np.column_stack(
        [Rotation.from_matrix(fit.rotation @ turn.T).as_rotvec(), fit.translation, fit.scale]
    )
    assert_covariance_matches_scatter(found[:, : 6 + scale], fit.covariance())


def test_bad_arguments():
    with pytest.raises(ValueError, match="must be pairs"):
        align(SQUARE, SQUARE[:3])
    with pytest.raises(TypeError, match="True or False"):
        align(SQUARE, SQUARE, scale=2.0)
