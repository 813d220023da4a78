"""Nonlinear least squares and Poisson fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from jaxfit import Status, fit_curve, lstsq
from tests import nist_curves
from tests.support import assert_close, assert_covariance_matches_scatter, derivative

T = np.linspace(0, 4, 30, dtype=np.float32)
START = np.float32([4, 2, 0])


def decay(p, t):
    return p[0] * jnp.exp(-p[1] * t) + p[2]


def decays(count, noise=0.1):
    return np.float32(
        5 * np.exp(-1.3 * T) + 1 + noise * np.random.default_rng(0).standard_normal((count, len(T)))
    )


def by_scipy(y, start=START, bounds=(-np.inf, np.inf)):
    def errors(p):
        return p[0] * np.exp(-p[1] * T.astype(float)) + p[2] - y

    return optimize.least_squares(
        errors, np.float64(start), "cs", bounds, ftol=None, xtol=1e-15, gtol=1e-14
    ).x


@pytest.mark.parametrize("names", nist_curves.MODELS)
def test_nist_sets_from_both_starts(data, names):
    sets = [nist_curves.read(data, name) for name in names.split()]
    longest = max(len(rows) for rows, _ in sets)
    y, *x = np.array(
        [np.pad(r, ((0, longest - len(r)), (0, 0)), constant_values=np.nan) for r, _ in sets]
    ).transpose(2, 0, 1)
    *starts, params, errors = np.array([table for _, table in sets]).transpose(2, 0, 1)
    fit = fit_curve(
        nist_curves.MODELS[names], tuple(x) if len(x) > 1 else x[0], y, np.isfinite(y), start=starts
    )
    assert fit.ok.all()
    assert np.abs(fit.params / params - 1).max() < 1e-9
    # Lanczos1's residuals are the rounding of its data.
    assert np.abs(fit.stderr() / errors - 1)[:, np.array(names.split()) != "Lanczos1"].max() < 1e-7


@pytest.mark.optimised
def test_a_large_batch_with_slow_and_failed_fits_equals_scipy():
    y, start = decays(5000), np.tile(START, (5000, 1))
    start[7], start[4000], y[9, 3] = (-300, 40, 100), np.nan, np.nan
    fit = fit_curve(decay, T, y, start=start)
    assert np.flatnonzero(~fit.ok).tolist() == [9, 4000]
    assert (fit.status[np.array([9, 4000])] == Status.INVALID.value).all()
    assert fit.steps[7] > 2 * fit.steps[0]
    for i in 0, 7, 2500, 4999:
        assert_close(fit.params[i], by_scipy(y[i]), 1e-7)
    assert_covariance_matches_scatter(fit.params[fit.ok], fit.covariance()[fit.ok])


def test_running_out_of_steps_keeps_the_best_so_far():
    y = decays(2)
    fit = fit_curve(decay, T, y, start=START, max_steps=1)
    assert fit.status.tolist() == [Status.NOT_CONVERGED] * 2
    assert fit.steps.tolist() == [1, 1]
    assert (fit.rss <= ((4 * np.exp(-2 * T) - y) ** 2).sum(-1) * 1.000001).all()


def test_bounds_hold_and_carry_the_derivative():
    def params(lower):
        return fit_curve(decay, T, y, start=START, bounds=(lower, np.float32([9, 1, 9]))).params

    y, lower = decays(1)[0], np.float32([0, 0, 1])
    assert_close(params(lower), by_scipy(y, [4, 0.5, 2], (lower, [9, 1, 9])), 1e-7)
    shape = np.exp(-T.astype(float))
    assert_close(jax.jacrev(params)(lower), np.outer([-shape.sum() / (shape @ shape), 0, 1], [0, 0, 1]), 1e-6)


def test_dicts_several_predictors_and_a_fixed_parameter():
    def model(p, x):
        return p["gain"] * x[0] ** p["power"] + p["tilt"] * x[1]

    x = T, np.cos(T)  # The first row is zero to a power.
    y = 3 * T**0.7 - x[1]
    options = {
        "start": {"tilt": -1, "power": np.float32([1.5, 0.5]), "gain": 1},
        "bounds": ({"tilt": -1}, {"tilt": -1}),
    }
    fit, pull = jax.vjp(lambda y: fit_curve(model, x, y, **options).params, y)
    assert_close(fit, {"gain": [3, 3] * np.ones(2), "power": np.full(2, 0.7), "tilt": -np.ones(2)}, 1e-6)
    (gradient,) = pull({"gain": jnp.ones(2), "power": jnp.zeros(2), "tilt": jnp.zeros(2)})
    assert_close(gradient @ T**0.7, 2, 1e-5)
    fit = fit_curve(model, x, y, **options)
    assert_close(fit.predict((1.0, 0.5)), np.full(2, 2.5), 1e-6)
    assert (fit.stderr(absolute_sigma=True) > 0).tolist() == [[True, True, False]] * 2


def test_derivatives_in_a_captured_value_use_the_true_hessian():
    def rate(offset, y):
        return fit_curve(lambda p, t: p[0] * jnp.exp(-p[1] * t) + offset, T, y, start=START[:2]).params[1]

    y = decays(1, noise=1.5)[0]  # With errors so large, Gauss-Newton's matrix is off by several percent.
    expected = derivative(lambda t: rate(np.array([0.5 + t]), np.float64(y)))
    assert_close(jax.grad(rate)(jnp.float32([0.5]), y), expected, 1e-6)


def test_a_model_is_compiled_once_but_sees_new_captured_values(caplog):
    def slope(level):
        return fit_curve(lambda p, t: p[0] * t * level, T, T, start=START[:1]).params

    one, five = jnp.float32(1), jnp.float32(5)
    first = slope(one)
    with jax.log_compiles():
        second = slope(five)
    assert "Compiling" not in caplog.text
    assert_close((first, second), (1, 0.2), 1e-7)


def test_a_model_that_mixes_rows_sees_them_all():
    def smoothed(p, t):
        return jnp.convolve(decay(p, t - t.mean()), np.array([0.25, 0.5, 0.25]), "same")

    truth, keep = np.array([2.0, 0.5, 1.0]), np.arange(len(T)) != 5
    with jax.enable_x64(True):
        y = np.float32(smoothed(truth, np.float64(T)))
        expected = smoothed(truth, np.float64(T[:9]))
    padded = np.where(keep, y, np.float32(np.nan))
    fit = fit_curve(smoothed, T, padded, keep, start=START)
    assert_close((fit.params, fit.predict(T[:9])), (truth, expected), 2e-6)
    gradient = jax.grad(lambda y: fit_curve(smoothed, T, y, keep, start=START).params[0])(padded)
    assert gradient[5] == 0
    assert_close(gradient @ y, 2, 1e-5)  # Scaling the data scales the height.


@pytest.mark.parametrize(
    ("model", "by_row"),
    [
        (lambda p, t: jnp.where(t > 1, jax.nn.softplus(p[0] * t), jnp.ones_like(t)), True),
        (lambda p, t: (t[:, None] ** np.arange(3.0)) @ p, True),
        (lambda p, t: p[0] * t / len(t), False),
        (lambda p, t: p[0] * t[::-1], False),
        (lambda p, t: p[0] * (t - t[0]), False),
        (lambda p, t: p[0] * t * jnp.arange(len(t)), False),
        (lambda p, t: p[0] * T, False),
        (lambda p, t: p[0] * jnp.cumsum(t), False),
    ],
)
def test_only_models_that_treat_rows_alike_are_run_by_row(model, by_row):
    assert jax.eval_shape(lambda: fit_curve(model, T, T, start=START))._model.by_row == by_row


def test_a_model_that_has_changed_is_not_traced_again():
    def model(p, t):
        return gain * p[0] * (t - t.mean())

    gain = 1
    fit = fit_curve(model, T, T, start=START[:1])
    gain = 2
    with pytest.raises(ValueError, match="has changed"):
        fit.predict(T[:9])


def test_a_model_that_gives_nan_backs_off():
    fit = fit_curve(
        lambda p, t: jnp.log(p[0] + t), T, np.log(T + np.float32(0.01)), start=np.float32([[50], [-1]])
    )
    assert fit.status.tolist() == [Status.OK, Status.INVALID]
    assert_close(fit.params[0], 0.01, 1e-6)


@pytest.mark.parametrize("bounds", [None, (None, [9e9, 9e12])])
def test_unix_times_and_redundant_parameters(bounds):
    x, noise = 1_700_000_000 + np.arange(100), np.random.default_rng(0).standard_normal(100)
    x = np.array([x, np.full(100, 3)])
    y = 2.0 * np.arange(100) + noise
    fit = fit_curve(lambda p, t: p[0] * t + p[1], x, y, start=[1, 1], bounds=bounds)
    line = lstsq(x[0, :, None], y, intercept=True)
    assert fit.status.tolist() == [Status.OK, Status.DEGENERATE]
    np.testing.assert_allclose(fit.params[0], np.append(line.coef, line.intercept), rtol=1e-7)
    np.testing.assert_allclose(fit.stderr()[0], line.stderr(), rtol=1e-6)
    assert_close(fit[1].predict(3), y.mean(), 1e-9)


def test_many_parameters():
    def waves(p, t):
        return jnp.tanh(jnp.cos(t[:, None] * np.arange(20)) @ p)

    t, truth = np.linspace(0, np.pi, 200), np.random.default_rng(0).standard_normal(20) / 4
    fit = fit_curve(waves, t, np.tanh(np.cos(t[:, None] * np.arange(20)) @ truth), start=np.zeros(20))
    assert fit.ok
    assert_close(fit.params, truth, 1e-13)


@pytest.mark.optimised
def test_poisson_fits_are_unbiased_at_low_counts():
    def spot(p, x):
        return p[0] * jnp.exp(-((x - p[1]) ** 2) / 8) + p[2]

    x = np.arange(-15, 16, dtype=np.float32)
    counts = np.float32(np.random.default_rng(0).poisson(30 * np.exp(-(x**2) / 8) + 2, (4000, 31)))
    fit = fit_curve(spot, x, counts, start=np.float32([20, 0.5, 5]), noise="poisson")
    assert fit.ok.all()
    assert abs(fit.params[:, 2].mean() - 2) < 0.02
    assert_covariance_matches_scatter(fit.params, fit.covariance())
    means = np.float64(fit.predict(x))
    logs = np.log(np.maximum(counts, 1) / means)
    assert_close(
        (fit.deviance, fit.rss),
        (2 * (counts * logs - counts + means).sum(-1), ((counts - means) ** 2).sum(-1)),
        1e-6,
    )
    # With a free height and background, the likelihood's equations make the fitted total that of the counts.
    gradient = jax.grad(
        lambda y: fit_curve(spot, x, y, start=fit.params[0], noise="poisson").predict(x).sum()
    )
    assert_close(gradient(counts[0]), np.ones(31), 1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": lambda p, t: p[0] * t[:, None]}, ValueError, r"gives float64\[30,1\] for 30 rows"),
        ({"model": T}, TypeError, "must be a function"),
        ({"start": 1.0}, ValueError, r"write one parameter as \[p\]"),
        ({"start": {}}, ValueError, "start"),
        ({"bounds": ([0, 0], 1)}, ValueError, r"bound has shape \(2,\)"),
        ({"start": {"a": 1}, "model": lambda p, t: t, "bounds": ({"b": 0}, 1)}, ValueError, "keys"),
        ({"start": [1, 1]}, ValueError, "past the end of its 2 parameters"),
        ({"x": np.ones((30, 2))}, ValueError, "pass a tuple"),
        ({"noise": "normal"}, ValueError, "'gaussian', 'poisson'"),
        ({"x": (1, 2, 3)}, ValueError, "one array"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fit_curve(**{"model": decay, "x": T, "y": T, "start": START} | change)


def test_counts_leave_a_start_whose_mean_is_zero():
    x, counts = np.arange(6.0), np.array([[0, 4, 3, 4, 3, 4.0], [1, 4, 3, 4, 3, 4]])
    fit = fit_curve(
        lambda p, x: p[0] + p[1] * x, x, counts, start=[[[0, 1]], [[1, 1]]], bounds=(0, None), noise="poisson"
    )
    assert fit.ok.all()
    assert_close(fit.params[0], fit.params[1], 1e-9)


def test_singular_steps_and_branches_not_taken_do_not_harm_derivatives():
    def model(p, t):
        ramp = jnp.where(t > 2, jnp.sqrt(p[0] * (t - 2)), p[0] * (t - 2))
        return ramp + jnp.exp(-(jnp.log(t / p[1]) ** 2)) + 1 / (1 + jnp.exp(p[2] * (2 - t) + 900 * (t < 1)))

    def rate(y):
        return fit_curve(model, T, y, start=truth).params[0]

    truth = np.float32([2, 1.5, 3])
    with jax.numpy_dtype_promotion("standard"):
        y = np.asarray(model(truth, T)) + 0.01 * np.cos(9 * T)
    assert_close(
        jax.grad(rate)(y) @ np.sin(T),
        derivative(lambda t: rate(np.float64(y) + t * np.sin(np.float64(T)))),
        1e-5,
    )
    assert_close(rate(np.float64(y)), 2, 1e-2)


def test_a_start_midway_between_two_equal_peaks_does_not_stay_there():
    x = np.arange(-15, 16, dtype=np.float32) / 4
    y = np.exp(-((x - 1.5) ** 2)) + np.exp(-((x + 1.5) ** 2))
    fit = fit_curve(lambda p, x: p[0] * jnp.exp(-((x - p[1]) ** 2)), x, y, start=np.float32([1, 0]))
    assert fit.ok
    assert_close(np.abs(fit.params), np.array([1, 1.5]), 0.03)


def test_an_absent_peak_ends_on_its_bound():
    def peak(p, t):
        return p[0] * jnp.exp(-((t - p[1]) ** 2)) + p[2]

    fit = fit_curve(
        peak,
        T,
        1 - np.exp(-((T - 2) ** 2)) / 9,
        start=np.float32([1, 2, 1]),
        bounds=([0, 1.9, 0], [9, 2.1, 9]),
    )
    assert (fit.status, fit.params[0]) == (Status.DEGENERATE, 0)
    assert fit.steps < 20
