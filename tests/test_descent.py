"""Descent on the loss of a line, checked against D1 - R."""

import jax
import numpy as np
import optax
import pytest

from jaxfit import Status, descend_line, fit_line, line_mse
from tests.support import assert_close, cloud

POINTS = cloud(np.random.default_rng(0), (5, 30), (2, 0.4), offset=10)


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_the_defaults_reach_the_minimum_at_any_offset_scale_and_shape(dtype):
    rng = np.random.default_rng(0)
    cases = [(s, o, t) for s in (1e-12, 1, 1e12) for o in (0, 1e3, 1e5) for t in (0.99, 0.1, 1e-4, 0)]
    points = np.array(
        [s * cloud(rng, (20, 50), (1, thickness), offset) for s, offset, thickness in cases], dtype
    )
    descent, fit = descend_line(points), fit_line(points)
    np.testing.assert_array_equal(descent.status, fit.status)
    thick = np.array([t > 0 for *_, t in cases])
    np.testing.assert_allclose(descent.mse[thick], fit.mse[thick], rtol=1e-6)
    assert_close(descent.normal[fit.ok], fit.normal[fit.ok], 1e-6)


@pytest.mark.parametrize(
    ("optimizer", "steps"),
    [
        (optax.adam(0.05), 300),
        (optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.cosine_decay_schedule(1.0, 100))), 100),
        # JAX 0.12's unoptimised code for a batch of line searches never ends.
        pytest.param(optax.lbfgs(), 20, marks=pytest.mark.optimised),
    ],
    ids=["adam", "clipped", "lbfgs"],
)
def test_any_optimiser_with_a_state_for_each_set(optimizer, steps):
    descent = descend_line(POINTS, optimizer=optimizer, steps=steps)
    assert descent.ok.all()
    assert_close(descent.gap + fit_line(POINTS).mse, descent.mse, 1e-14)
    assert_close(descent.history, line_mse(*descent.path[:, 1:].T, POINTS).T, 1e-12)
    alone = descend_line(POINTS[2], optimizer=optimizer, steps=steps)
    assert_close(alone.history, descent.history[2], 1e-9)


def test_a_start_on_the_saddle_does_not_converge():
    descent = descend_line([[-2, 0], [2, 0], [0, 1], [0, -1]], start=(0, 0))
    assert descent.status == Status.NOT_CONVERGED
    assert (descent.mse, descent.gap) == (2, 1.5)


def test_too_few_steps_or_too_long_ones_give_the_best_line_so_far():
    descent = descend_line(POINTS, optimizer=optax.sgd(np.float64(1e200)), start=(1, 2), steps=4)
    assert (descent.status == Status.NOT_CONVERGED).all()
    assert_close((descent.r, descent.theta), (np.ones(5), np.full(5, 2)), 1e-13)
    assert_close(descent.mse, line_mse(1, 2, POINTS), 1e-13)
    assert_close(descent.mse, (descent.residuals(POINTS) ** 2).mean(-1), 1e-13)
    assert not descend_line(POINTS, start=(1, 2), optimizer=optax.sgd(0.5), steps=3).ok.any()


def test_an_optimiser_may_close_over_a_traced_rate():
    status = jax.vmap(lambda rate: descend_line(POINTS, optimizer=optax.sgd(rate)).status)(
        np.float32([1e-4, 0.5])
    )
    assert status.tolist() == [[Status.NOT_CONVERGED] * 5, [Status.OK] * 5]


def test_bad_options():
    with pytest.raises(TypeError, match="optax optimiser"):
        descend_line(POINTS, optimizer=optax.adam)
    with pytest.raises(TypeError, match="pair"):
        descend_line(POINTS, start=1.0)
    with pytest.raises(ValueError, match="steps is 0"):
        descend_line(POINTS, steps=0)
    assert descend_line(POINTS[0], start=(np.nan, 0)).status == Status.INVALID
