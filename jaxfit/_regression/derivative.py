"""The derivatives of a linear fit. They come from the normal equations, whichever method solved them."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._numerics.derivatives import implicit, known
from jaxfit._numerics.loops import per_fit
from jaxfit._regression.problem import Answer, Factor, Problem, penalty
from jaxfit._regression.refine import coefficients
from jaxfit._regression.solve import Solved

# The means over rows are kept apart, and joined by plain array arithmetic. JAX then knows which of them a
# gradient does not reach, and the coefficients do not pay for the derivative of the covariance.


def vary(solved: Solved, problem: Problem) -> Solved:
    """The solution with its derivatives."""
    factor = solved.factor
    answer = solved.answer
    rank = problem.rank
    intercept = problem.design.intercept
    added = per_fit(
        lambda f, ridge: penalty(ridge, f.weight, f.scale, intercept), rank, factor, problem.ridge
    )
    mean = functools.partial(problem.table().mean_outer, weight=factor.weight, status=answer.status)

    theta, drift = _moving_coefficients(solved, problem, added, mean)

    def residual_terms(fixed: tuple[Factor, Answer], row: Array) -> tuple[Array, Array]:
        z = fixed[0].row(row[:-1], intercept)
        r = fixed[1].residual(z, row[-1], fixed[1].theta, intercept)
        return jnp.append(z, r), r[None]

    def target_terms(answer: Answer, row: Array) -> tuple[Array, Array]:
        return (jnp.array([1, row[-1] / answer.scale - answer.mean]),) * 2

    # With r the residual as found and d the step from there, the normal equations give
    # mean((r - z . d)**2) = mean(r**2) - d . (mean(z r) + added * theta).
    products, target = mean(residual_terms, (factor, answer))[..., 0], mean(target_terms, answer)
    pull = known(lax.stop_gradient(added) * answer.theta, products[..., :-1]) + added * theta
    growth, (root, weight) = known(1, target[..., 0, 0]), _moving_root(solved, problem, added)
    mse = (known(answer.mse, products[..., -1]) - (known(0, theta) * pull).sum(-1)) / growth
    shift = known(0, target[..., 0, 1]) / growth
    total = known(answer.variance, target[..., 1, 1]) / growth - shift**2
    total = total + jnp.where(factor.spans_constant, 0, (answer.mean + shift) ** 2)
    moved = answer._replace(theta=theta + drift, mse=mse)
    found = known(solved.coefficients, coefficients(problem, factor, moved))
    return Solved(factor._replace(weight=weight), moved, found, root, known(solved.total, total))


def _moving_coefficients(solved: Solved, problem: Problem, added: Array, mean: Any) -> tuple[Array, Array]:
    """The root of the normal equations, and its drift within their null space.

    The shortest solution is `G y` for some `y`, so it follows the normal matrix `G` out of its range.
    """
    factor = solved.factor
    answer = solved.answer
    rank = problem.rank
    intercept = problem.design.intercept
    n = factor.root.shape[-1]

    def preimage(factor: Factor, theta: Array) -> Array:
        y = factor.solve(theta[:n] * (factor.scale.max() / factor.scale) ** 2)
        return jnp.where(factor.rank < n + intercept, y, 0)

    def terms(fixed: tuple[Factor, Answer, Array], row: Array) -> tuple[Array, Array]:
        z = fixed[0].row(row[:-1], intercept)
        product = lax.stop_gradient(z[:n] @ fixed[2])  # Its change moves the image only within the range.
        return z, jnp.array([fixed[1].residual(z, row[-1], fixed[1].theta, intercept), product])

    def conditions(unknown: Array) -> Array:  # For the root and for the image `G y`, from one pass.
        theta, image = jnp.unstack(unknown, axis=-1)
        return jnp.stack([added * theta, image], -1) - mean(terms, (factor, answer._replace(theta=theta), y))

    def solve(factor: Factor, v: Array) -> Array:
        return jnp.stack([factor.solve(v[:, 0]), v[:, 1]], -1)

    y = per_fit(preimage, rank, factor, answer.theta)
    root = jnp.stack([answer.theta, jnp.zeros_like(answer.theta)], -1)
    theta, image = jnp.unstack(implicit(conditions, root, lambda v: per_fit(solve, rank, factor, v)), axis=-1)
    return theta, per_fit(
        lambda null, x: jnp.pad(null @ x[:n], (0, int(intercept))), rank, factor.null, image
    )


def _moving_root(solved: Solved, problem: Problem, added: Array) -> tuple[Array, Array]:
    """The root, for weights that still sum to one, and the total weight."""
    factor, table = solved.factor, problem.table(with_target=not problem.is_shared)

    def whitened(fixed: tuple[Factor, Array], row: Array) -> tuple[Array, Array]:
        return (fixed[0].row(row[:-1], problem.design.intercept) @ fixed[1],) * 2

    def moved(root: Array, products: Array, added: Array, growth: Array) -> Array:
        # Pt G P has become I + e, and P (I + e)**-0.5 is the new root.
        e, eye = known(0, products + root.T @ (added[:, None] * root)), np.eye(len(root))
        return root @ (eye - e @ (eye / 2 - e @ (3 / 8 * eye - 5 / 16 * e))) * jnp.sqrt(growth)

    growth = known(
        1, table.mean_outer(lambda *_: (jnp.ones(1),) * 2, None, factor.weight, factor.status)[..., 0, 0]
    )
    products = table.mean_outer(whitened, (factor, solved.root), factor.weight, factor.status)
    return per_fit(moved, problem.rank, solved.root, products, added, growth), factor.weight * growth
