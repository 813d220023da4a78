"""Oracles and generators that tests share."""

import jax
import numpy as np


def assert_close(actual, expected, tolerance):
    """Each array of a pytree is finite, and within `tolerance` of its largest expected entry."""
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = np.asarray(a, float), np.asarray(e, float)
        assert np.isfinite(a).all()
        np.testing.assert_allclose(a, e, rtol=0, atol=tolerance * (np.abs(e).max(initial=0) or 1))


def rotation(rng, order):
    q = np.linalg.qr(rng.standard_normal((order, order)))[0]
    return q * np.sign(np.linalg.det(q)) ** np.eye(order)[0]


def cloud(rng, shape, deviations, offset=1.0):
    """Gaussian sets `(*shape, d)` with these principal deviations, each turned and moved at random."""
    order, batch = len(deviations), shape[:-1]
    turns = np.linalg.qr(rng.standard_normal((*batch, order, order)))[0]
    return (rng.standard_normal((*shape, order)) * deviations) @ turns + offset * rng.standard_normal(
        (*batch, 1, order)
    )


def principal_axes(points, weights=None):
    """The centroid, variances and axes by a float64 SVD, with the last component of each axis positive."""
    points = np.asarray(points, float)
    w = np.ones(points.shape[:-1]) if weights is None else np.asarray(weights, float)
    w = (w / w.sum(-1, keepdims=True))[..., None]
    mean = (w * points).sum(-2, keepdims=True)
    offsets = points - mean
    offsets -= (w * offsets).sum(-2, keepdims=True)
    _, deviations, axes = np.linalg.svd(np.sqrt(w) * offsets, full_matrices=False)
    return mean[..., 0, :], deviations**2, axes * np.sign(axes[..., -1:])


def derivative(fn, step=1e-3):
    """The derivative at zero of a pytree-valued function of a scalar, by sixth-order differences."""
    stencil = {-3: -1, -2: 9, -1: -45, 1: 45, 2: -9, 3: 1}

    def combine(*values):
        return sum(c * np.asarray(v, float) for c, v in zip(stencil.values(), values)) / (60 * step)

    return jax.tree.map(combine, *(fn(k * step) for k in stencil))


def assert_covariance_matches_scatter(params, covariances, tolerance=0.1):
    """Over fits to independent noise, to within this part of each product of two standard deviations."""
    scatter, expected = np.cov(np.asarray(params, float).T), np.asarray(covariances, float).mean(0)
    deviations = np.sqrt(np.diag(expected))
    assert np.abs((scatter - expected) / np.outer(deviations, deviations)).max() < tolerance


def assert_lowers_for_a_gpu(traced):
    """In float64, with no product that the device could round."""
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "f64" in text
    assert not any("dot_general" in line and "f32" in line for line in text.splitlines())
