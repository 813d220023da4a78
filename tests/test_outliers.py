"""`robust` and `ransac`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxfit
from jaxfit import Status, fit_line, fit_plane, lstsq, moments, ransac, robust
from tests.fits import FITS, ROW
from tests.support import assert_close, assert_covariance_matches_scatter, assert_lowers_for_a_gpu, derivative
from tests.test_contract import sample

KEY = jax.random.key(0)
COUNT, ROWS = 1000, 60
WRAPPERS = {"robust": robust, "ransac": partial(ransac, key=KEY, threshold=0.3)}
regress = partial(lstsq, intercept=True)


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


def lines(outliers=0.4, seed=0):
    """Points near y = 2 x + 1, of which the first are gross outliers: scattered, clustered or on a line."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-3, 3, (COUNT, ROWS))
    points = np.stack([x, 2 * x + 1], -1) + 0.05 * rng.standard_normal((COUNT, ROWS, 2))
    bad = int(outliers * ROWS)
    points[0::3, :bad] += rng.uniform(5, 100, points[0::3, :bad].shape) * [1, -1]
    points[1::3, :bad] = points[1::3, :bad] / 1000 + [30, 0]
    points[2::3, :bad, 1] = 50 - points[2::3, :bad, 0]
    return np.float32(points), np.ones((COUNT, ROWS), np.float32)


@pytest.mark.optimised
def test_forty_percent_of_outliers_do_not_move_a_line(wrap):
    points, weights = lines()
    found, clean = wrap(fit_line, points, weights=weights), fit_line(points[:, 24:])
    assert found.ok.all()
    assert (np.abs(found.fit.theta - clean.theta) < clean.stderr()[:, 1]).all()


def test_bad_sets_are_flagged_and_padding_changes_nothing(wrap):
    points, weights = lines()
    weights[:, -10:] = 0
    good = wrap(fit_line, points.copy(), weights=weights.copy())
    points[:, -10:] = np.nan
    points[5], weights[5] = np.roll(points[5], 7, 0), np.roll(weights[5], 7)
    weights[0], points[1, 0], weights[2, 0], weights[3, 0], weights[4, 1:] = 0, np.nan, -1, np.inf, 0
    found = wrap(fit_line, points, weights=weights)
    assert found.status[:6].tolist() == [Status.EMPTY, *[Status.INVALID] * 3, Status.DEGENERATE, Status.OK]
    assert np.isnan(found.fit.r[:4]).all()
    assert_close(found.fit.r[5:], good.fit.r[5:], 1e-7)


def test_derivatives_are_those_of_the_fixed_point(wrap):
    points, weights = (x[:5] for x in lines(0.2))
    rng = np.random.default_rng(1)
    weights += rng.random(weights.shape, np.float32)
    weights[3], points[4, 0] = 0, np.nan
    point, u = (points, weights), tuple(rng.standard_normal(x.shape, np.float32) for x in (points, weights))

    def slope(points, weights):
        return wrap(fit_line, points, weights=weights).filled(0.0).fit.theta.sum()

    u[1][3] = 0

    def along(t):
        return slope(*(np.float64(x) + t * np.float64(dx) for x, dx in zip(point, u)))

    (_, gradient), (forward, product) = jax.jit(
        lambda: jax.jvp(jax.value_and_grad(slope, (0, 1)), point, u)
    )()
    assert not any(x[3:].any() for x in gradient)
    first, second = (sum(np.vdot(np.float64(g), x) for g, x in zip(y, u)) for y in (gradient, product))
    assert_close((first, forward), (derivative(along, 1e-5),) * 2, 1e-4)
    assert_close(second, (along(2e-5) + along(-2e-5) - 2 * along(0)) / 4e-10, 1e-2)


@pytest.mark.parametrize("row", FITS, ids=lambda row: row.name)
def test_every_fit_can_be_wrapped(row):
    """Tracing covers all that depends on the fit's arguments, and `robust` samples as `ransac` does."""
    data, weights = sample(row)
    plain = jax.eval_shape(lambda: row.fit(*data, weights=weights))
    found = jax.eval_shape(partial(robust, row.fit, *data, weights=weights))
    assert (type(found.fit), found.fit.mse.shape) == (type(plain), plain.mse.shape)


@pytest.mark.parametrize(("name", "how"), [("york", "robust"), ("align", "ransac")])
def test_other_families_reject_their_outliers(name, how):
    row = ROW[name]
    data = [np.float32(x) for x in row.sample(np.random.default_rng(0), (3, 60))]
    data[-1][:, :15] += (
        30
        * np.random.default_rng(1).uniform(1, 2, data[-1][:, :15].shape)
        * np.float32([1, -1, 1] * 5)[(..., *[None] * (data[-1].ndim - 2))]
    )
    found = robust(row.fit, *data) if how == "robust" else ransac(row.fit, *data, key=KEY, threshold=5.0)
    kept = np.asarray(found.inliers)
    assert found.ok.all()
    assert kept[:, :15].mean() < 0.1
    assert kept[:, 15:].mean() > 0.9


@pytest.mark.optimised
def test_the_table_top(data):
    points = np.float32(np.loadtxt(data / "scans" / "table_scene_mug_every4th.xyz"))
    for found in robust(fit_plane, points), ransac(fit_plane, points, key=KEY, threshold=0.01):
        assert found.ok
        np.testing.assert_allclose(
            [*found.fit.normal, found.fit.offset], [-0.016190, 0.837697, 0.545895, 0.528749], 0, 3e-4
        )
    assert abs(found.inliers.sum() - 30_926) < 5


def test_stackloss_and_stars(data):
    loss, *columns = np.loadtxt(data / "small" / "stackloss.csv", np.float32, delimiter=",", skiprows=1).T
    a = np.transpose(columns)
    huber = robust(regress, a, loss, loss="huber").fit
    np.testing.assert_allclose(
        [huber.intercept, *huber.coef], [-41.0265, 0.82937, 0.92611, -0.12785], 0, 1e-4
    )
    x, y = np.loadtxt(data / "small" / "starsCYG.csv", np.float32, delimiter=",", skiprows=1).T
    assert 2 < robust(regress, x[:, None], y).fit.coef[0] < 4


@pytest.mark.parametrize(
    ("loss", "rho"), [("l1", np.abs), ("cauchy", lambda u: np.log1p((u / 2.385) ** 2))], ids=["l1", "cauchy"]
)
def test_the_loss_is_minimised_at_a_given_scale(loss, rho):
    points = lines(0.1)[0][::3]
    found = robust(fit_line, points, loss=loss, scale=0.05)
    assert found.ok.all()

    def cost(line):
        return rho((points[0] @ [np.cos(line[1]), np.sin(line[1])] - line[0]) / 0.05).sum()

    start = np.float64([found.fit.r[0], found.fit.theta[0]])
    assert cost(start) < optimize.minimize(cost, start, method="Nelder-Mead", tol=1e-12).fun + 1e-3


def test_a_coarse_coordinate_does_not_hide_outliers_in_a_fine_one():
    rng = np.random.default_rng(0)
    points = np.float32(np.array([4e6, 100]) + rng.standard_normal((COUNT, ROWS, 2)) * [100, 0.01])
    points[:, :10, 1] += 0.5
    found = robust(fit_line, points, weights=lines()[1])
    assert found.ok.all()
    assert not found.inliers[:, :10].any()


def test_a_failed_start_is_flagged():
    points = lines()[0][:2]
    start = fit_line(points, np.arange(ROWS) >= np.array([[24], [ROWS]]))
    assert robust(fit_line, points, start=start).status.tolist() == [Status.OK, Status.INVALID]


def test_the_wrappers_and_sums_lower_for_a_gpu_with_no_rounded_product():
    def outputs(points):
        groups = jaxfit.grouped_moments(points, groups=np.arange(ROWS) % 3, num_groups=3)
        found = [wrap(fit_line, points) for wrap in WRAPPERS.values()]
        return found, groups.sum(), jaxfit.rolling_moments(points, window=5)

    assert_lowers_for_a_gpu(jax.jit(outputs).trace(lines()[0]))


def test_the_robust_scale_and_covariance_are_honest():
    points, weights = lines(0)
    found = robust(fit_line, points, weights=weights)
    assert_close(found.scale, np.median(found.distances(points), -1) / 0.6744898, 1e-5)
    assert_covariance_matches_scatter(
        np.column_stack([found.fit.r, found.fit.theta]), found.covariance(), 0.12
    )


def test_ransac_stops_early_and_admits_to_no_consensus():
    points, weights = lines()
    points[:200] = np.geomspace(5, 1e6, 200)[:, None, None] * np.random.default_rng(0).random((200, ROWS, 2))
    found = WRAPPERS["ransac"](fit_line, points, weights=weights)
    assert (found.status[:200] == Status.NOT_CONVERGED.value).all()
    assert found.trials[199] == 10_000
    assert found.trials[200:].max() <= 32
    np.testing.assert_array_equal(found.inliers, found.distances(points) <= 0.3)
    assert_close(found.fit.r, fit_line(points, found.inliers).r, 1e-7)


def test_ransac_maps_over_keys_with_another_hypothesis():
    points = lines()[0][0]
    run = partial(ransac, fit_line, points, threshold=0.3, max_trials=1, hypothesis=fit_plane)
    found = jax.vmap(lambda key: run(key=key))(jax.random.split(KEY, 200))
    assert (found.trials == 1).all()
    assert not found.ok.any()
    assert 0.25 < (found.inliers.sum(-1) == 36).mean() < 0.5  # About 0.6**2 of the samples are clean.


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda p: ransac(fit_line, p, key=KEY, threshold=0),
            ValueError,
            "threshold is 0.0, but must be positive",
        ),
        (lambda p: ransac(fit_line, p, key=0, threshold=1), TypeError, "JAX key"),
        (lambda p: ransac(fit_line, p, key=KEY, threshold=1, confidence=99), ValueError, "confidence"),
        (lambda p: robust(fit_line, p, loss="l2"), ValueError, "'tukey', 'huber', 'cauchy', 'l1'"),
        (lambda p: robust(fit_line, p, scale=-1), ValueError, "scale"),
        (lambda p: robust(fit_line, jax.eval_shape(moments, p)), TypeError, "Moments lack"),
        (lambda p: robust(partial(fit_line, weights=p[:, 0]), p), TypeError, "weights bound"),
        (lambda p: robust(lambda p, weights: p, p), TypeError, "one of jaxfit's fits"),
        (lambda p: robust(partial(jaxfit.line_mse, 0, 0), p), TypeError, "one of jaxfit's fits"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((5, 2), np.float32))


def test_weights_are_inverse_variances():
    rng = np.random.default_rng(0)
    sigma = np.geomspace(0.002, 0.2, ROWS)
    points = np.float32(
        np.linspace([-3, -5], [3, 7], ROWS)[rng.permutation(ROWS)]
        + sigma[:, None] * rng.standard_normal((COUNT, ROWS, 2))
    )
    found = robust(fit_line, points, weights=np.tile(np.float32(sigma**-2), (COUNT, 1)))
    assert found.inliers.mean() > 0.97
    assert abs(found.scale.mean() - 1) < 0.05
    assert_covariance_matches_scatter(
        np.column_stack([found.fit.r, found.fit.theta]), found.covariance(), 0.25
    )


@pytest.mark.optimised
def test_a_narrow_peak_is_not_taken_for_outliers():
    def peak(p, t):
        return p[0] * jnp.exp(-(((t - p[1]) / p[2]) ** 2) / 2) + p[3]

    t = np.linspace(0, 8, 40, dtype=np.float32)
    y = np.float32(
        10 * np.exp(-(((t - 4) / 0.3) ** 2) / 2) + 1 + np.random.default_rng(0).normal(0, 0.1, (100, 40))
    )
    y[:, :3] += 5
    found = robust(
        partial(jaxfit.fit_curve, peak, start=np.tile(np.float32([9, 4.1, 0.35, 1]), (100, 1))), t, y
    )
    assert found.ok.all()
    assert_close(found.fit.params[:, 0], np.full(100, 10), 0.05)
