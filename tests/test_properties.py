"""No fit is OK and wrong: extreme scales, offsets and weights, duplicates and exact fits, against mpmath."""

from typing import NamedTuple

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfit

ROWS = 12


class Trouble(NamedTuple):
    seed: int
    scale: int
    """This and the next three are powers of ten."""
    offset: int
    noise: int
    spread: int
    """Of the weights."""
    distinct: int

    def rows(self, exact):
        """Noisy, moved and scaled rows of which some are repeated, and their weights."""
        rng = np.random.default_rng(self.seed)
        rows = exact(rng) + 10.0**self.noise * rng.standard_normal(exact(rng).shape)
        rows = (np.resize(rows[: self.distinct], rows.shape) + 10.0**self.offset) * 10.0**self.scale
        return rows, 10.0 ** (self.spread * rng.random(ROWS))

    def is_mild(self):
        return self.spread <= 3 and self.distinct == ROWS


troubles = st.builds(
    Trouble,
    st.integers(0, 999),
    st.sampled_from([0, -120, -30, 30, 120]),
    st.sampled_from([0, 3, 6]),
    st.sampled_from([-2, -6, -20]),
    st.sampled_from([0, 3, 12, 30]),
    st.sampled_from([ROWS, ROWS, ROWS, 6, 3, 2]),
)


def minimum(errors, start, weights):
    """Gauss-Newton in 100 digits, on errors of order one."""
    with mpmath.workdps(100):
        params, roots = mpmath.matrix(list(start)), mpmath.diag([mpmath.sqrt(w) for w in weights])
        for _ in range(12):
            params -= mpmath.qr_solve(
                roots * mpmath.jacobian(errors, params), roots * mpmath.matrix(errors(*params))
            )[0]
        return np.array(params.tolist(), float)[:, 0]


def unscaled(x, trouble):
    with mpmath.workdps(100):
        return np.vectorize(
            lambda v: mpmath.mpf(v) / mpmath.mpf(10) ** trouble.scale - mpmath.mpf(10) ** trouble.offset
        )(x)


def arc(rng):
    angle = rng.uniform(0, 4, ROWS)
    return np.stack([np.cos(angle), np.sin(angle)], -1)


def slope(rng):
    return rng.uniform(-1, 1, (ROWS, 1)) * [1, 2]


def circle(trouble):
    points, weights = trouble.rows(arc)
    fit, z = jaxfit.fit_circle(points, weights), unscaled(points, trouble)
    found = [*unscaled(fit.center, trouble), fit.radius / 10.0**trouble.scale]
    return fit, found, lambda a, b, r: [mpmath.hypot(x - a, y - b) - r for x, y in z], weights


def york(trouble):
    points, weights = trouble.rows(slope)
    sigma = np.linspace([1, 2], [3, 0.5], ROWS)
    fit, z = jaxfit.fit_york(points, weights, sigma=sigma * 10.0**trouble.scale), unscaled(points, trouble)
    x, y = unscaled(fit.centroid, trouble)

    def errors(a, b):
        return [(y - a * x - b) / mpmath.hypot(a * u, v) for (x, y), (u, v) in zip(z, sigma)]

    return fit, [float(fit.slope), y - float(fit.slope) * x], errors, weights


def decay(p, x):
    return p[0] + p[1] * p[2] ** x


def curve(trouble):
    y, weights = trouble.rows(lambda _: 3 * 0.6 ** np.arange(ROWS))
    x, unit = np.resize(np.arange(trouble.distinct), ROWS), 10.0**trouble.scale
    fit, z = jaxfit.fit_curve(decay, x, y, weights, start=[y.min(), 2 * unit, 0.5]), unscaled(y, trouble)
    found = [unscaled(fit.params[0], trouble).item(), fit.params[1] / unit, fit.params[2]]
    return fit, found, lambda *p: [decay(p, int(u)) - v for u, v in zip(x, z)], weights


def align(trouble):
    rows, weights = trouble.rows(lambda rng: arc(rng) @ [[1, 0, 0.6, 0.8], [0, 1, -0.8, 0.6]])
    fit, z = jaxfit.align(rows[:, :2], rows[:, 2:], weights), unscaled(rows, trouble)

    def errors(angle, a, b):
        gaps = [mpmath.mpc(x, y) * mpmath.expj(angle) - mpmath.mpc(u - a, v - b) for x, y, u, v in z]
        return [part for gap in gaps for part in (gap.real, gap.imag)]

    shift = unscaled(fit.apply(np.full((1, 2), 10.0 ** (trouble.offset + trouble.scale)))[0], trouble)
    return fit, [np.arctan2(*fit.rotation[::-1, 0]), *shift], errors, np.repeat(weights, 2)


def regression(trouble):
    rows, weights = trouble.rows(slope)
    fit, z = jaxfit.lstsq(rows[:, :1], rows[:, 1], weights, intercept=True), unscaled(rows, trouble)
    level = unscaled(fit.predict([[10.0 ** (trouble.offset + trouble.scale)]]), trouble)
    return fit, [*fit.coef, *level], lambda a, b: [a * x + b - y for x, y in z], weights


@pytest.mark.parametrize("problem", [circle, york, curve, align, regression])
@given(trouble=troubles)
def test_an_ok_fit_is_the_minimum(problem, trouble):
    fit, found, errors, weights = problem(trouble)
    assert fit.ok or not trouble.is_mild()
    if fit.ok:
        # Weights that span many decades make a problem ill conditioned.
        tolerance = 1e-11 * 10.0**trouble.offset if trouble.is_mild() else 1e-3
        np.testing.assert_allclose(np.float64(found), minimum(errors, found, weights), tolerance, tolerance)
