"""Every window and every group equals a fresh fit of its rows."""

import jax
import numpy as np
import pytest

from jaxfit import Status, fit_line, grouped_moments, lstsq, moments, rolling_moments
from tests.support import assert_close


def rows(length, dtype=np.float32):
    """Two drifting series far from the origin, with a huge outlier, a NaN, and rows without weight."""
    rng = np.random.default_rng(0)
    a = (1e4 + rng.standard_normal((2, length, 2)).cumsum(1)).astype(dtype)
    b, w = a.sum(-1) + rng.standard_normal((2, length), dtype), rng.uniform(0.5, 2, length).astype(dtype)
    a[0, 9], b[1, 30], a[:, 21], w[20:23] = 1e12, np.nan, np.nan, 0
    return a, b, w


def assert_same_moments(actual, expected, tolerance):
    np.testing.assert_array_equal(actual.status, expected.status)
    np.testing.assert_array_equal(actual.count, expected.count)
    actual, expected = actual.filled(1.0), expected.filled(1.0)
    np.testing.assert_allclose(actual.mean, expected.mean, rtol=tolerance)
    deviations = np.sqrt(np.diagonal(np.asarray(expected.covariance, float), axis1=-2, axis2=-1))
    error = np.abs(np.asarray(actual.covariance) - np.asarray(expected.covariance))
    assert (error <= tolerance * deviations[..., None] * deviations[..., None, :]).all()


@pytest.mark.parametrize(
    ("length", "window", "dtype"), [(40, 1, np.float32), (100_003, 7, np.float32), (400, 150, float)]
)
def test_every_window_equals_its_rows(length, window, dtype):
    a, b, w = rows(length, dtype)
    index = np.arange(window - 1, length)[:, None] - np.arange(window)
    rolling = rolling_moments(a, b=b, weights=w, window=window)
    assert (rolling.status[:, : window - 1] == Status.EMPTY.value).all()
    expected = moments(a[:, index], b=b[:, index], weights=w[index])
    assert_same_moments(rolling[:, window - 1 :], expected, 1e-13 if dtype is float else 2e-7)


def test_a_window_longer_than_the_data_and_no_data():
    assert rolling_moments(np.ones((5, 2)), window=10**9).status.tolist() == [Status.EMPTY] * 5
    assert rolling_moments(np.ones((0, 2)), window=3).shape == (0,)


@pytest.mark.parametrize("length", [60, 70_001])
def test_every_group_equals_its_rows(length):
    a, b, w = rows(length)
    groups = np.random.default_rng(1).choice([-1, 0, 2, 3, 4], length, p=[0.1, 0.6, 0.1, 0.1, 0.1])
    grouped = grouped_moments(a, b=b, weights=w, groups=groups, num_groups=6)
    expected = moments(a[:, None], b=b[:, None], weights=w * (groups == np.arange(6)[:, None]))
    assert_same_moments(grouped, expected, 2e-7)
    assert_close(
        lstsq(grouped[1], intercept=True).filled(0).coef,
        lstsq(expected[1], intercept=True).filled(0).coef,
        2e-7,
    )


@pytest.mark.parametrize("kind", ["rolling", "grouped"])
def test_gradients_equal_those_of_masked_fits(kind):
    a, _, w = rows(40)
    points, i = a[1] - np.float32(1e4), np.arange(40)
    if kind == "rolling":
        masks = (i[:, None] - 8 < i) & (i <= i[:, None]) & (i[:, None] >= 7)
        ours = lambda p, w: fit_line(rolling_moments(p, weights=w, window=8))  # noqa: E731
    else:
        masks = i % 4 == np.arange(5)[:, None]
        ours = lambda p, w: fit_line(grouped_moments(p, weights=w, groups=i % 4, num_groups=5))  # noqa: E731

    def gradient(fit):
        return jax.jit(jax.grad(lambda p, w: fit(p, w).filled(0.0).mse.sum(), (0, 1)))(points, w)

    assert_close(gradient(ours), gradient(lambda p, w: fit_line(p, w[None] * np.float32(masks))), 1e-5)


def test_bad_groups_and_windows():
    a = np.ones((3, 2), np.float32)
    with pytest.raises(ValueError, match="groups holds 2, but must be below num_groups"):
        grouped_moments(a, groups=[0, 1, 2], num_groups=2)
    with pytest.raises(TypeError, match="must hold integers"):
        grouped_moments(a, groups=[0.0, 1.0, 1.0], num_groups=2)
    with pytest.raises(ValueError, match="window is 0"):
        rolling_moments(a, window=0)
    assert (
        grouped_moments(a, groups=jax.numpy.arange(3), num_groups=2).status.tolist() == [Status.INVALID] * 2
    )
