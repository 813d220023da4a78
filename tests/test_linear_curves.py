"""Polynomials and bases, and the NIST linear sets."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import Polynomial

from jaxfit import Status, fit_basis, fit_polynomial, lstsq
from tests.support import assert_close, derivative

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6))]


@pytest.mark.parametrize("name", NIST)
def test_nist_linear_sets_to_13_digits(data, name):
    path = data / "nist_lls" / f"{name}.dat"
    certified, errors = np.array(re.findall(r"B\d+ +(\S+) +(\S+) *\n", path.read_text()), float).T
    table = np.loadtxt(path, skiprows=60)
    if name.startswith("NoInt"):
        fit = lstsq(table[:, 1:], table[:, 0])
        found = fit.coef, fit.stderr()
    elif name == "Longley":
        fit = lstsq(table[:, 1:], table[:, 0], intercept=True)
        found = np.append(fit.intercept, fit.coef), np.roll(fit.stderr(), 1)
    else:
        fit = fit_polynomial(table[:, 1], table[:, 0], degree=len(certified) - 1)
        found = fit.coef, fit.stderr()
    assert fit.ok
    np.testing.assert_allclose(found[0], certified, rtol=1e-13)
    np.testing.assert_allclose(found[1], errors, rtol=1e-7, atol=0 if errors.any() else 1e-14)
    assert_close(fit.r_squared, float(re.search(r"R-Squared +(\S+)", path.read_text())[1]), 1e-11)


def test_a_float32_cubic_over_calendar_years_predicts_with_its_derivatives():
    years = np.arange(2000, 2025, dtype=np.float32)
    y = np.sin(years / 5)
    fit, peer = fit_polynomial(years, y, degree=3), Polynomial.fit(years.astype(float), y.astype(float), 3)
    np.testing.assert_allclose(fit.coef, peer.convert().coef, rtol=1e-7)
    for k in 0, 1, 3, 4:
        assert_close(fit.predict(years, derivative=k), peer.deriv(k)(years.astype(float)), 1e-7)
    assert fit.predict(2030).shape == ()


@pytest.mark.parametrize("degree", [0, 40])
def test_extreme_degrees_over_unix_times(degree):
    x = 1_700_000_000 + np.arange(2000)
    y = np.cos(np.arange(2000) / 100)
    fit = fit_polynomial(x, y, degree=degree)
    assert fit.ok
    assert_close(fit.predict(x), np.polynomial.Chebyshev.fit(x - x[0], y, degree)(x - x[0]), 1e-12)


def test_too_few_distinct_abscissas():
    fit = fit_polynomial(np.float32([1, 1, 2, 2]), np.float32([0, 2, 3, 5]), degree=2)
    assert (fit.status, fit.rank, fit.rss) == (Status.DEGENERATE, 2, 4)


def test_a_basis_may_close_over_traced_values_and_be_singular_at_padding():
    x, y = np.float32([0, 1, 2, 3, 4, 5]), np.float32([9, 1, 3, 2, 5, 4])

    def rss(k, x=x, y=y):
        fit = fit_basis(x, y, x > 0, basis=[lambda x: 1, lambda x: jnp.log(k * x + x * x)])
        return fit.rss + fit.predict(np.float32(2.5))

    def expected(k):
        t = np.array([1, 2, 3, 4, 5, 2.5])
        design = np.stack([np.ones(6), np.log(k * t + t * t)], -1)
        coef, (rss,), *_ = np.linalg.lstsq(design[:5], y[1:].astype(float))
        return rss + design[5] @ coef

    with jax.numpy_dtype_promotion("standard"):
        value, slope = jax.jit(jax.vmap(jax.value_and_grad(rss)))(np.float32([1, 2]))
    assert_close(
        np.array([value[1], slope[1]]), np.array([expected(2), derivative(lambda t: expected(2 + t))]), 1e-7
    )


def test_a_basis_keeps_what_it_closed_over_when_it_was_fitted():
    x = np.linspace(0, 3, 7, dtype=np.float32)
    basis, fits = [lambda x: jnp.sin(k * x)], []
    for k in 1.0, 3.0:  # noqa: B007
        fits.append(fit_basis(x, np.sin(3 * x), basis=basis))
    assert fits[1].rss < 1e-12 < fits[0].rss
    assert_close(fits[0].predict(x), fits[0].coef * np.sin(x), 2e-7)
    mapped = jax.vmap(lambda k: fit_basis(x, np.sin(3 * x), basis=[lambda x: jnp.sin(k * x)]))(
        np.float32([1, 3])
    )
    assert_close(mapped.predict(x), np.array([fit.predict(x) for fit in fits]), 2e-7)


def test_an_infinite_slope_at_a_masked_row_sends_back_no_nan():
    x, y = np.arange(5, dtype=np.float32), np.float32([0, 1, 1.5, 1.7, 2])
    value, slope = jax.value_and_grad(
        lambda k: fit_basis(x, y, x > 0, basis=[lambda x: jnp.sqrt(k * x)]).coef[0]
    )(1.0)
    assert_close(slope, -value / 2, 2e-7)


def test_one_far_abscissa_does_not_lower_the_rank():
    x = np.append(np.linspace(0, 1, 39), 1000).astype(np.float32)
    fit = fit_polynomial(x, np.sin(5 * x), degree=4)
    powers = x[:, None].astype(float) ** np.arange(5)
    assert fit.ok
    assert_close(fit.rss, np.linalg.lstsq(powers / powers.max(0), np.sin(5 * x).astype(float), 0)[1][0], 1e-5)


def test_bad_arguments_name_the_fix():
    x = np.arange(5.0)
    with pytest.raises(ValueError, match="degree is -1, but must be from 0"):
        fit_polynomial(x, x, degree=-1)
    with pytest.raises(ValueError, match=r"y has shape \(4,\)"):
        fit_polynomial(x, x[1:], degree=1)
    with pytest.raises(TypeError, match="sequence of one or more functions"):
        fit_basis(x, x, basis=jnp.sin)
    with pytest.raises(ValueError, match=r"basis\[0\] gives float64\[2\]"):
        fit_basis(x, x, basis=[lambda x: jnp.array([x, x])])
