"""The rules that every fit follows, checked for each row of the table of fits."""

import dataclasses
import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit import Status
from tests.fits import FITS, LEADERS, ROW
from tests.support import assert_close, assert_lowers_for_a_gpu, derivative

BATCH, ROWS = 6, 48  # Most tests share one shape, and so one compilation.

leading = pytest.mark.parametrize("row", LEADERS, ids=lambda row: row.name)


@pytest.fixture(params=FITS, ids=lambda row: row.name)
def row(request):
    return request.param


def sample(row, shape=(BATCH, ROWS), seed=0):
    """Data and weights in float32."""
    rng = np.random.default_rng(seed)
    data = tuple(x.astype(np.float32) for x in row.sample(rng, shape))
    return data, rng.uniform(0.5, 2, shape).astype(np.float32)


def wide(tree):
    return jax.tree.map(lambda x: np.asarray(x, float), tree)


def run(row, data, weights=None):
    return row.fit(*data, weights=weights)


def fields(row, fit):
    return {name: getattr(fit, name) for name in row.fields}


def everything(row, data, weights):
    """Every smooth field and method."""
    fit = run(row, data, weights)
    methods = {name: getattr(fit, name)(*data) for name in row.methods}
    return (
        fields(row, fit)
        | methods
        | {"covariance": fit.covariance(), "stderr": fit.stderr(absolute_sigma=True)}
    )


def loss(row, data, weights):
    """A scalar through which the outputs pass, and those. NaNs are dropped as a caller would drop them."""
    total, outputs = (
        0,
        everything(row, data, weights) if row in LEADERS else fields(row, run(row, data, weights)),
    )
    for x in jax.tree.leaves(outputs):
        shares = np.cos(np.arange(x.size // len(x), dtype=x.dtype)).reshape(1, *x.shape[1:])
        xp = np if isinstance(x, np.ndarray) else jnp
        total += (xp.where(xp.isfinite(x), x, 0) * shares).sum()
    return total, outputs


@functools.cache
def derivatives(row):
    """One program for the loss's gradient, its Hessian along a direction, and each output's tangent."""

    def run(point, direction):
        (gradient, _), rest = jax.jvp(
            jax.grad(functools.partial(loss, row), (0, 1), has_aux=True), point, direction
        )
        return gradient, *rest

    return jax.jit(run)


@functools.cache
def gradient(row):
    if row not in LEADERS:
        return jax.jit(jax.grad(lambda *point: loss(row, *point)[0], (0, 1)))
    return lambda *point: derivatives(row)(point, jax.tree.map(np.zeros_like, point))[0]


def tangents(row):
    return lambda point, direction: derivatives(row)(point, direction)[2]


def moved(point, direction, step):
    return jax.tree.map(lambda x, dx: x + step * dx, wide(point), wide(direction))


def random_like(tree, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: 0.1 * rng.standard_normal(x.shape, np.float32), tree)


def inner(a, b):
    return sum(np.vdot(x, y) for x, y in zip(jax.tree.leaves(wide(a)), jax.tree.leaves(wide(b))))


# Batching


def test_data_and_weights_broadcast_under_vmap(row):
    data, weights = sample(row)
    mapped = jax.eval_shape(jax.vmap(lambda data: run(row, data, weights[:5])), data)
    assert mapped.shape == mapped.mse.shape == (BATCH, 5)


@leading
def test_leading_axes_broadcast_and_map_and_narrow_types_give_float32(row):
    data, weights = sample(row)
    data = [(x[:2] * 2**row.bits).astype(np.int32) for x in data]
    weights = jnp.asarray(weights[:3], jnp.bfloat16)
    mapped = jax.vmap(lambda data: run(row, data, weights))(data)
    assert (mapped.shape, mapped.mse.dtype) == ((2, 3), np.float32)
    expected = run(row, [x.repeat(3, 0) for x in wide(data)], np.tile(np.float32(weights), (2, 1)))
    for name in row.fields:
        x = getattr(mapped, name)
        assert_close(x.reshape(BATCH, *x.shape[2:]), getattr(expected, name), row.tolerance)


def test_a_plain_call_compiles_once(row, caplog):
    run(row, *sample(row))
    with jax.log_compiles():
        run(row, *sample(row, seed=1))
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 0)()
        assert "Compiling" in caplog.text


# Derivatives


def test_the_gradient_matches_float64_differences(row):
    point = sample(row)
    direction, grad = random_like(point, 1), gradient(row)(*point)
    expected = derivative(lambda t: loss(row, *moved(point, direction, t))[0], 1e-4)
    assert abs(inner(grad, direction) - expected) < row.tolerance * inner(grad, grad) ** 0.5


@leading
def test_each_tangent_matches_float64_differences(row):
    point = sample(row)
    direction = random_like(point, 1)
    expected = derivative(lambda t: everything(row, *moved(point, direction, t)), 1e-4)
    assert_close(tangents(row)(point, direction), expected, 5 * row.tolerance)


@leading
def test_second_derivatives_match_float64_differences(row):
    point = sample(row)
    u, v = random_like(point, 1), random_like(point, 2)
    expected = derivative(
        lambda s: derivative(lambda t: loss(row, *moved(moved(point, u, s), v, t))[0], 1e-2), 1e-2
    )
    product = derivatives(row)(point, u)[1]
    assert abs(inner(product, v) - expected) < row.tolerance * inner(product, product) ** 0.5


@leading
def test_the_derivative_in_a_zero_weight_is_one_sided(row):
    data, weights = sample(row)
    weights[:, 3] = 0
    direction = jax.tree.map(np.zeros_like, data), np.float32(weights == 0)
    actual = tangents(row)((data, weights), direction)
    beyond = [everything(row, *moved((data, weights), direction, k * 1e-4)) for k in (1, 2, 3)]
    for name in actual.keys() - {"covariance"}:  # That jumps, with the degrees of freedom.
        assert_close(
            actual[name], (-2.5 * beyond[0][name] + 4 * beyond[1][name] - 1.5 * beyond[2][name]) / 1e-4, 1e-5
        )


# Weights


def test_a_weight_repeats_a_row(row):
    data, _ = sample(row)
    weights = np.repeat(np.float32([2, 1, 0]), ROWS // 4 * np.array([1, 1, 2])) * np.ones(
        (BATCH, 1), np.float32
    )
    repeated = [np.concatenate([x[0, : ROWS // 2], x[0, : ROWS // 4]]) for x in data]
    assert_close(
        [x[0] for x in fields(row, run(row, data, weights)).values()],
        [*fields(row, run(row, repeated)).values()],
        row.tolerance,
    )


@pytest.mark.parametrize("padding", [np.nan, np.inf, 1e30])
def test_a_padded_set_in_a_batch_equals_the_short_set_alone(row, padding):
    data, _ = sample(row)
    keep = np.arange(ROWS) % 4 != 0
    padded = tuple(np.where(keep.reshape(-1, *[1] * (x.ndim - 2)), x, np.float32(padding)) for x in data)
    weights = np.tile(np.float32(keep), (BATCH, 1))
    fit = run(row, padded, weights)
    assert fit.ok.all()
    for i in 0, BATCH - 1:
        short = run(row, [x[i, keep] for x in data])
        assert_close(
            jax.tree.map(lambda x, i=i: np.asarray(x)[i], (fields(row, fit), fit.covariance())),
            (fields(row, short), short.covariance()),
            3 * row.tolerance,
        )
    if not np.isfinite(padding):
        for grad in jax.tree.leaves(wide(gradient(row)(padded, weights))):
            assert np.isfinite(grad).all()
            assert not grad[:, ~keep].any()


# Failure


def test_bad_sets_are_flagged_and_harm_no_other(row):
    data, weights = sample(row)
    good, good_gradient = everything(row, data, weights), gradient(row)(data, weights)
    weights[1] = 0
    data[-1][2, 5] = np.nan
    weights[3, 7], weights[4, 0] = -1, np.inf
    fit = run(row, data, weights)
    assert fit.status.tolist() == [Status.OK, Status.EMPTY, *[Status.INVALID] * 3, Status.OK]
    for name, x in wide(everything(row, data, weights)).items():
        np.testing.assert_array_equal(x[::5], wide(good[name])[::5])
        assert np.isnan(x[1:5]).all()
    for grad, expected in zip(*map(jax.tree.leaves, wide([gradient(row)(data, weights), good_gradient]))):
        np.testing.assert_array_equal(grad[::5], expected[::5])
        assert not grad[1:5].any()
    filled = fit.filled(7.0)
    assert all((x[1:5] == 7).all() for x in wide([*fields(row, filled).values(), filled.distances(*data)]))


def test_too_few_distinct_rows_give_finite_values_and_gradients(row):
    data, weights = sample(row)
    weights[:3, 1:] = 0
    for x in data:
        x[3:] = x[3:, :1]
    fit = run(row, data, weights)
    assert (fit.status == Status.DEGENERATE.value).all()
    assert np.isfinite(fit.mse).all()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient(row)(data, weights)))


def test_empty_axes(row):
    data, _ = sample(row)
    status = jax.jit(lambda: run(row, [x[:, :0] for x in data]).status)()
    assert status.tolist() == [Status.EMPTY] * BATCH
    assert jax.eval_shape(lambda: run(row, [x[:0] for x in data])).mse.shape == (0,)


@leading
def test_an_empty_batch_runs(row):
    assert run(row, [x[:0] for x in sample(row)[0]]).mse.size == 0


def test_bad_arguments_name_their_cause(row):
    data, weights = sample(row)
    with pytest.raises(ValueError, match=r"weights has shape \(6, 48, 1\).*column"):
        run(row, data, weights[..., None])
    with pytest.raises(ValueError, match=r"do not broadcast.*weights \(5,\)"):
        run(row, data, weights[:5])
    with pytest.raises(TypeError, match="complex64"):
        run(row, [x.astype(np.complex64) for x in data])


# Precision


def test_float32_is_computed_in_float64(row):
    data, weights = sample(row)
    actual, expected = everything(row, data, weights), everything(row, wide(data), weights)
    chex.assert_type(list(actual.values()), [np.float32] * len(actual))
    assert all(isinstance(x, np.ndarray) and x.dtype == np.float64 for x in expected.values())
    assert_close(actual, expected, row.tolerance)
    assert not jax.enable_x64.value


@pytest.mark.parametrize("row", [ROW["plane"], ROW["lstsq"]], ids=["plane", "lstsq"])
def test_float64_data_beside_a_tracer_is_not_rounded(row):
    data, weights = sample(row)
    data = [x * 1e-3 + 1e2 for x in wide(data)]
    traced = jax.jit(lambda w: run(row, data, w))(weights)
    assert traced.mse.dtype == np.float32
    assert_close(traced.mse, run(row, data, weights).mse, row.tolerance)


def test_lists_are_float64(row):
    data, weights = sample(row)
    expected = run(row, wide(data), weights).mse
    np.testing.assert_array_equal(run(row, [x.tolist() for x in data], weights).mse, expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "power"), [(np.float32, 50), (np.float32, -50), (float, 480), (float, -480)]
)
def test_a_power_of_two_scales_the_answer(row, dtype, power):
    data, weights = sample(row)
    data = [x.astype(dtype) for x in data]
    fit, scaled = run(row, data, weights), row.scaled(power, [np.ldexp(x, power) for x in data], weights)
    assert scaled.ok.all()
    for name, x in fields(row, scaled).items():
        if row.fields[name] is None:
            continue
        assert_close(
            np.ldexp(wide(x), -power * row.fields[name]), getattr(fit, name), 1e-12 if dtype is float else 0
        )


# Results


@leading
def test_results_are_frozen_pytrees_that_index_and_pickle(row):
    data, weights = sample(row)
    fit = run(row, data, weights)
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.mse = 0
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(fit)), fit)
    assert "mse=" in repr(fit)
    assert "status=OK" in repr(fit[0])
    assert len(list(fit)) == BATCH
    np.testing.assert_array_equal(fit[..., ::2].mse, fit.mse[::2])
    distances = fit.distances(*data)
    assert_close(fit[np.arange(BATCH) == 4].distances(*(x[4] for x in data))[0], distances[4], 2e-7)


def test_mse_is_the_mean_squared_distance(row):
    data, weights = sample(row)
    fit = run(row, data, weights)
    assert_close(np.average(np.square(fit.distances(*data)), -1, weights), fit.mse, 2 * row.tolerance)


def test_only_absolute_sigma_depends_on_the_size_of_the_weights(row):
    data, weights = sample(row)
    fit, heavy = run(row, data, weights), run(row, data, 4 * weights)
    assert_close(heavy.covariance(absolute_sigma=False), fit.covariance(absolute_sigma=False), row.tolerance)
    assert_close(2 * heavy.stderr(absolute_sigma=True), fit.stderr(absolute_sigma=True), row.tolerance)
    assert_close(fit.stderr() ** 2, np.diagonal(fit.covariance(), axis1=-2, axis2=-1), 2 * row.tolerance)


@pytest.mark.parametrize(
    "row", [r for r in FITS if r.name not in ("align", "york")], ids=lambda row: row.name
)
def test_the_variances_at_the_rows_add_up_to_the_number_of_parameters(row):
    """They are the leverages, whose sum is the trace of a projection."""
    data, weights = sample(row)
    fit = run(row, data, weights)
    leverages = weights * fit.stderr_at(data[0], absolute_sigma=True) ** 2
    # The covariance of a flat fit also allows for the noise in its levers.
    np.testing.assert_allclose(leverages.sum(-1), fit.min_points, 0.35 if hasattr(fit, "centroid") else 1e-5)


def test_the_order_of_the_rows_does_not_matter(row):
    data, weights = sample(row)
    order = np.random.default_rng(3).permutation(ROWS)
    shuffled = run(row, [x[:, order] for x in data], weights[:, order])
    assert_close(fields(row, shuffled), fields(row, run(row, data, weights)), row.tolerance)


def test_it_lowers_for_a_gpu_with_no_rounded_product(row):
    point = sample(row)
    traced = (
        derivatives(row).trace(point, point)
        if row in LEADERS
        else jax.jit(functools.partial(everything, row)).trace(*point)
    )
    assert_lowers_for_a_gpu(traced)
