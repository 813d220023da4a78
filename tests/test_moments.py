"""Moments: merging, storing, and fits from them."""

import itertools
import pathlib
from functools import partial

import chex
import jax
import numpy as np
import pytest

import jaxfit
from jaxfit import Moments, Status, fit_line, fit_plane, lstsq, moments
from tests.support import assert_close, cloud, derivative

RNG = np.random.default_rng(0)
A = cloud(RNG, (4, 30), (3, 1, 0.2), offset=5).astype(np.float32)
B, W = A.sum(-1) + RNG.standard_normal((4, 30), np.float32), RNG.uniform(0.5, 2, (4, 30)).astype(np.float32)


def test_the_fields_are_the_plain_weighted_sums():
    found, (a, b, w) = moments(A, b=B, weights=W), (x.astype(float) for x in (A, B, W))
    rows = np.column_stack([a[0], b[0]])
    assert found.count.tolist() == [30] * 4
    assert_close((found.weight, found.btb), (w.sum(-1), (w * b * b).sum(-1)), 1e-7)
    assert_close((found.ata, found.atb), (a.mT @ (w[..., None] * a), ((w * b)[..., None] * a).sum(1)), 1e-7)
    assert_close(
        (found[0].mean, found[0].covariance),
        (np.average(rows, 0, w[0]), np.cov(rows.T, aweights=w[0], bias=True)),
        1e-7,
    )


@pytest.mark.parametrize(
    ("fit", "columns", "outputs"),
    [
        (fit_line, 2, lambda fit: (fit.r, fit.theta, fit.covariance())),
        (partial(jaxfit.line_mse, 1.0, 2.0), 2, lambda loss: loss),
        (jaxfit.descend_line, 2, lambda fit: (fit.r, fit.history)),
        (fit_plane, 3, lambda fit: (fit.normal, fit.variances, fit.stderr())),
        (partial(jaxfit.fit_subspace, dim=1), 3, lambda fit: (fit.basis, fit.mse)),
    ],
    ids=["line", "line_mse", "descent", "plane", "subspace"],
)
def test_orthogonal_fits_take_merged_moments(fit, columns, outputs):
    points = A[..., :columns]
    pieces = sum(moments(points[:, i : i + 15], weights=W[:, i : i + 15]) for i in (0, 15))
    assert_close(outputs(fit(pieces)), outputs(fit(points.astype(float), W)), 2e-7)


def test_lstsq_takes_moments():
    options = {"method": "eigh", "intercept": True, "ridge": 0.5}

    def outputs(fit):
        return (
            fit.coef,
            fit.intercept,
            fit.rss,
            fit.r_squared,
            fit.dof,
            fit.singular_values(),
            fit.covariance(),
        )

    pieces = moments(A, b=B, weights=W).sum()
    assert_close(
        outputs(lstsq(pieces, **options)),
        outputs(lstsq(A.reshape(-1, 3), B.ravel(), W.ravel(), **options)),
        2e-7,
    )


def test_sums_flag_what_they_cannot_solve_and_remember_their_resolution():
    x = np.linspace(1, 2, 50)
    a = np.stack([np.stack([np.ones(50), 1 + x * small], -1) for small in (1e-2, 1e-6, 1e-9)])
    assert lstsq(moments(a, b=x)).status.tolist() == [Status.OK, Status.DEGENERATE, Status.DEGENERATE]
    rounded = np.stack([x, x + 273.15], -1).astype(np.float32)
    assert lstsq(moments(rounded, b=x) + moments(np.zeros((0, 2)), b=[]), intercept=True).rank == 2


def test_ten_thousand_merges_in_a_scan_far_from_the_origin():
    points = cloud(np.random.default_rng(1), (40_000,), (30, 10, 0.01), offset=1e4).astype(np.float32)
    total, _ = jax.lax.scan(
        lambda total, piece: (total + moments(piece), None), moments(points[:0]), points.reshape(10_000, 4, 3)
    )
    merged, whole = fit_plane(total), fit_plane(points.astype(float))
    assert total.count == 40_000
    assert_close(
        (merged.normal, merged.centroid, merged.mse), (whole.normal, whole.centroid, whole.mse), 1e-6
    )


def test_a_grid_in_survey_coordinates_from_its_rows():
    x, y = np.array(list(itertools.product(range(9), repeat=2))).T / 2
    points = (np.stack([x, y, x / 2], -1) + np.array([500_000, 4_000_000, 100])).astype(np.float32)
    fit = fit_plane(sum(moments(points.reshape(9, 9, 3))))
    assert fit.ok
    assert_close(fit.normal, np.array([-1, 0, 2]) / 5**0.5, 1e-7)


def test_counts_are_exact_past_2_to_the_32():
    one = total = moments(A[0, :1])
    for _ in range(40):
        total += total
    assert (total + one).count == 2**40 + 1


def test_an_empty_piece_changes_nothing_and_an_invalid_one_is_flagged():
    weights = W * np.float32([[1], [0], [-1], [1]])
    full, empty, invalid, _ = moments(A, weights=weights)
    assert (empty.status, empty.count, empty.weight, empty.ata.max()) == (Status.EMPTY, 0, 0, 0)
    for merged in full + empty, empty + full:
        chex.assert_trees_all_equal(merged, full)
    assert (empty + empty).status == Status.EMPTY
    for merged in full + invalid, moments(A, weights=weights).sum(0):
        assert merged.status == fit_plane(merged).status == Status.INVALID
        assert np.isnan(merged.ata).all()


def test_gradients_flow_through_merges():
    def streamed(a, b, w):
        def step(total, piece):
            return total + moments(piece[0], b=piece[1], weights=piece[2]), None

        fit = lstsq(jax.lax.scan(step, moments(a[0, :0], b=b[0, :0]), (a, b, w))[0], intercept=True)
        return fit.coef.sum() + fit.mse

    def whole(a, b, w):
        fit = lstsq(a.reshape(-1, 3), b.ravel(), w.ravel(), intercept=True)
        return fit.coef.sum() + fit.mse

    point = A, B, W * np.float32([[1], [1], [1], [2]])
    for k, grad in enumerate(jax.jit(jax.grad(streamed, (0, 1, 2)))(*point)):
        turn = np.cos(9 * np.float64(point[k]))

        def along(t, k=k, turn=turn):
            return whole(*(np.float64(x) + (t * turn if i == k else 0) for i, x in enumerate(point)))

        assert_close(np.vdot(grad, turn), derivative(along), 1e-5)


def test_second_derivatives_through_a_sum():
    points, turn = A[..., :2], np.cos(A[..., 1:])
    actual = jax.jit(jax.jacfwd(jax.grad(lambda t: fit_line(moments(points + t * turn).sum()).theta)))(0.0)

    def theta(t):
        return fit_line((points + t * np.float64(turn)).reshape(-1, 2)).theta

    assert_close(actual, derivative(lambda s: derivative(lambda t: theta(s + t))), 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_saving_and_loading_is_bit_for_bit(tmp_path, dtype):
    saved = moments(A.astype(dtype), b=B, weights=W * np.float32([[1], [0], [-1], [1]]))
    saved.save(tmp_path / "sums")
    loaded = Moments.load(tmp_path / "sums")
    assert [path.name for path in tmp_path.iterdir()] == ["sums"]
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    for x, y in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved)):
        assert (type(x), x.dtype, x.tobytes()) == (type(y), y.dtype, y.tobytes())


def test_format_version_1_still_opens_and_others_are_refused(tmp_path):
    stored = Moments.load(pathlib.Path(__file__).with_name("moments_v1.npz"))
    assert stored.count == 3
    assert_close((stored.ata, stored.atb, stored.btb), (np.array([[21.0]]), np.array([49.0]), 115), 1e-7)
    np.savez(tmp_path / "later.npz", version=2)
    with pytest.raises(ValueError, match="format version 2"):
        Moments.load(tmp_path / "later.npz")


def test_misuse_names_the_cause():
    plain, targeted = moments(A), moments(A, b=B)
    with pytest.raises(ValueError, match="3 columns without b cannot merge with moments of 2 columns"):
        plain + moments(A[..., :2])
    with pytest.raises(ValueError, match="needs the rows"):
        lstsq(targeted, method="qr")
    with pytest.raises(ValueError, match="no target"):
        lstsq(plain)
    with pytest.raises(ValueError, match="must be of 2 columns without b"):
        fit_line(plain)
    with pytest.raises(TypeError, match="pass them to moments"):
        fit_plane(plain, W)
