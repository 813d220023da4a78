"""The float64 seal holds under JAX's other transformations and debugging modes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit import fit_curve, fit_line, fit_plane, ransac
from tests.support import assert_close, cloud

# In float32 arithmetic, the mse of lines this thin has no correct digit.
THIN = cloud(np.random.default_rng(0), (4, 100), (1, 1e-4)).astype(np.float32)


def mse(points):
    return fit_line(points).mse


def gradient_of_sum(fn):
    return jax.grad(lambda points: fn(points).sum())


def without_jit(fn):
    return jax.disable_jit()(fn)


TRANSFORMATIONS = {
    "vmap of jit": lambda fn: jax.vmap(jax.jit(fn)),
    "scan": lambda fn: lambda points: jax.lax.map(fn, points),
    "checkpoint": jax.checkpoint,
    "cond": lambda fn: lambda points: jax.lax.cond(points.sum() < 1e9, fn, lambda x: x[:, 0, 0], points),
    "export": lambda fn: jax.export.export(jax.jit(fn))(THIN).call,
    "disable_jit": without_jit,
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_values_and_gradients_keep_their_precision(name):
    transformed = TRANSFORMATIONS[name](mse)
    np.testing.assert_allclose(transformed(THIN), mse(THIN.astype(float)), rtol=1e-6)
    assert_close(gradient_of_sum(transformed)(THIN), gradient_of_sum(mse)(THIN), 1e-6)


def test_a_gradient_for_each_set_of_weights_with_shared_points():
    weights = np.random.default_rng(0).uniform(1, 2, (3, 100)).astype(np.float32)
    gradient = jax.grad(lambda points, weights: fit_line(points, weights).mse)
    expected = np.array([gradient(THIN[0], w) for w in weights])
    assert_close(jax.vmap(gradient, (None, 0))(THIN[0], weights), expected, 1e-6)


def test_debug_nans_passes_clean_fits_and_stops_at_an_empty_one():
    with jax.debug_nans(True):
        assert jnp.isfinite(gradient_of_sum(mse)(THIN)).all()
        with pytest.raises(FloatingPointError):
            fit_line(THIN, np.zeros(100, bool))


def test_x64_on_gives_jax_arrays_of_the_type_of_the_data():
    with jax.enable_x64(True):
        assert fit_line(THIN, np.ones(100)).mse.dtype == np.float32
        wide = jax.jit(mse)(THIN.astype(float))
    assert isinstance(wide, jax.Array)
    np.testing.assert_array_equal(wide, mse(THIN.astype(float)))


def test_float64_constants_inside_a_callers_jit_stay_float64():
    far = THIN.astype(float) + 1e6
    np.testing.assert_allclose(jax.jit(lambda scale: scale * mse(far))(1.0), mse(far), rtol=1e-7)


def test_small_fits_unroll_with_their_derivatives():
    """A step that the unroller does not know would fall back to the far slower `vmap`."""
    points = np.ones((1000, 9, 3), np.float32)
    gradient = jax.grad(
        lambda p, w: sum(
            fit.distances(x).sum() for x, fit in ((p, fit_plane(p, w)), (p[..., :2], fit_line(p[..., :2], w)))
        ),
        (0, 1),
    )
    assert "dot_general" not in jax.jit(gradient).lower(points, points[..., 0]).as_text()


def test_an_iterative_fit_inside_a_wrapper_under_all_of_them_at_once():
    def slope(points):
        fit = partial(fit_curve, lambda p, x: p[0] * x, start=np.ones(1, np.float32))
        return ransac(fit, *jnp.unstack(points, axis=-1), key=jax.random.key(0), threshold=1e3).fit.params[
            :, 0
        ]

    x, y = np.float64(THIN).T
    ratio = (x * y).sum(0) / (x * x).sum(0)
    expected = ratio, (np.array([y - 2 * ratio[None] * x, x]) / (x * x).sum(0)).T
    both = jax.jit(
        lambda points: (lambda out: (out[0], *out[1](jnp.ones(4))))(jax.vjp(jax.checkpoint(slope), points))
    )
    with jax.debug_nans(True), jax.disable_jit():
        assert_close(jax.export.export(both)(THIN).call(THIN), expected, 1e-6)
