"""What would keep the compiler busy for minutes is refused at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit

X = np.ones(9, np.float32)


@pytest.mark.parametrize(
    ("call", "limit"),
    [
        (lambda: jaxfit.fit_polynomial(X, X, degree=10_000), 500),
        (lambda: jaxfit.fit_basis(X, X, basis=[jnp.sin] * 251), 250),
        (lambda: jaxfit.fit_curve(lambda p, x: sum([p[0] * x] * 5000), X, X, start=[1]), 5000),
        (lambda: jaxfit.align(*np.ones((2, 9, 51), np.float32)).stderr(), 50),
    ],
)
def test_the_limit_is_named(call, limit):
    with pytest.raises(ValueError, match=rf"(most|to) {limit}\b"):
        jax.eval_shape(call)
