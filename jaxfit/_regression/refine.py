"""Correct a solution by its residuals, in float64 and then, where needed, in twice that precision."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._interface.status import has_values
from jaxfit._moments.table import weighed
from jaxfit._numerics.batches import in_chunks, in_loop, select
from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.devices import across_devices
from jaxfit._numerics.double import EPS, Double, hstack, power_of_two
from jaxfit._numerics.loops import per_fit, sum_rows
from jaxfit._numerics.queues import iterate, redo
from jaxfit._regression.problem import Answer, Factor, Problem, penalty, public, unscaled

_ENOUGH = 5e-14  # The relative error in each float64 coefficient that is left alone.


def polished(
    problem: Problem, factor: Factor, answer: Answer, eps: float, most: int, unsolved: bool
) -> Answer:
    """Take up to `most` Newton steps on each problem that is short of the precision `eps`, or `unsolved`."""
    rank, intercept = problem.rank, problem.design.intercept

    def terms(shared: tuple[Factor, Answer], row: Array, w: Array) -> tuple[Array, Array]:
        factor, answer = shared
        z = factor.row(row[:-1], intercept)
        r = answer.residual(z, row[-1], answer.theta, intercept)
        return w * r * z, w * r * r

    def is_short(factor: Factor, answer: Answer, step: Array) -> Array:
        # A step that moves the predictions by `step` leaves errors in proportion to it.
        size, condition = answer.size(factor, intercept), factor.condition()
        coefficients = EPS * condition**2 * step > jnp.maximum(eps / 4, 4 * EPS * condition) * size
        mse = EPS * step * size > jnp.maximum(eps, 1e-13) * answer.mse + (8 * EPS * size) ** 2
        return (coefficients | mse) & has_values(answer.status)

    def stepped(
        factor: Factor, answer: Answer, ridge: Array | None, gradient: Array, squares: Array
    ) -> tuple:
        share = divide(1, factor.weight) if problem.weights is None else 1
        added = penalty(ridge, factor.weight, factor.scale, intercept)
        step, mse, moved = _newton(
            factor, added, answer.theta, gradient * share - added * answer.theta, squares * share
        )
        answer = answer._replace(theta=answer.theta + step, mse=mse)
        return answer, is_short(factor, answer, moved)

    def step(state: tuple[Array, Array, Array], data: tuple[Problem, Factor, Answer]) -> tuple:
        (theta, mse, left), (problem, factor, answer) = state, data
        answer = answer._replace(theta=theta, mse=mse)
        sums = problem.table().weighed_against(factor.weight).sum(terms, (factor, answer))
        new, is_still = per_fit(stepped, problem.rank, factor, answer, problem.ridge, *sums)
        return select(left > 0, (new.theta, new.mse, jnp.where(is_still, left - 1, 0)), state)

    if unsolved:
        answer, short = per_fit(
            stepped, rank, factor, answer, problem.ridge, *_first_sums(problem, factor, answer)
        )
    else:
        short = per_fit(lambda f, a: is_short(f, a, a.size(f, intercept)), rank, factor, answer)
    state = answer.theta, answer.mse, jnp.where(short, most - unsolved, 0)
    if most > unsolved:
        state = iterate(
            step, lambda state: state[2] > 0, state, (problem, factor, answer), problem.b.shape[-1]
        )
    return answer._replace(theta=state[0], mse=state[1])


def _first_sums(problem: Problem, factor: Factor, answer: Answer) -> tuple[Array, Array]:
    """The sums at zero coefficients. For targets that share a design, they are one matrix product."""
    rank = problem.rank
    intercept = problem.design.intercept
    table = problem.table(with_target=False)

    def design(fixed: tuple, data: tuple, w: Array | None) -> Array:
        z, w = weighed(fixed[0].row(table.row(fixed[1], data)[:-1], intercept), w)
        return z * w * (1 if problem.weights is None else divide(1, fixed[0].weight))

    def product(fixed: tuple, answer: Answer, data: tuple, b: Array, w: Array | None) -> Array:
        t = b * (1 / answer.scale) - (answer.mean if intercept else 0)
        t = t if w is None else jnp.where(w > 0, t, 0)
        return jnp.einsum("...m,...mn->...n", t, per_fit(design, rank + 1, fixed, data, w))[..., None, :]

    shared = jax.tree.map(lambda x: jnp.expand_dims(x, rank), ((factor, table.shared), answer))
    gradient = in_chunks(product, (*shared, table.data, problem.b, problem.weights), rank, 2)[..., 0, :]
    count = factor.weight if problem.weights is None else 1
    squares = (answer.variance + (0 if intercept else answer.mean**2)) * count
    return jnp.where(has_values(answer.status)[..., None], across_devices(lax.psum, gradient), 0), squares


def _newton(
    factor: Factor, added: Array, theta: Array, gradient: Array, mse: Array
) -> tuple[Array, Array, Array]:
    """The step, the `mse` after it, and how far it moves the predictions."""
    step = factor.solve(gradient)
    fall = step @ gradient
    return step, jnp.maximum(mse - fall - (added * step) @ (2 * theta + step), 0), jnp.sqrt(jnp.abs(fall))


def coefficients(problem: Problem, factor: Factor, answer: Answer) -> Array:
    """The coefficients that users see."""
    return per_fit(
        functools.partial(_public, problem.design), problem.rank, problem.shared, factor, answer, answer.theta
    )


def _public(design: Any, shared: Any, factor: Factor, answer: Answer, theta: Any) -> Any:
    return public(
        design, shared, factor.origin * factor.scale, unscaled(factor, answer, theta, design.intercept)
    )


def refined(problem: Problem, factor: Factor, answer: Answer) -> tuple[Answer, Array]:
    """The answer and its public coefficients, each of which is right to 13 digits if the data decide it."""
    design, rank = problem.design, problem.rank

    def is_short(shared: Any, factor: Factor, answer: Answer, found: Array) -> Array:
        # Rounding errors in the residuals and in their products with the columns act as noise in the target.
        sizes = answer.size(factor, design.intercept) + factor.condition() * jnp.sqrt(answer.mse)
        noise = sizes * divide(1, jnp.sqrt(factor.rows))
        jacobian = jax.jacfwd(functools.partial(_public, design, shared, factor, answer))(answer.theta)
        n = len(factor.root)
        spread = jnp.sqrt(((jacobian[:, :n] @ factor.root) ** 2).sum(1) + (jacobian[:, n:] ** 2).sum(1))
        error = EPS * (spread * noise + jnp.abs(jacobian) @ jnp.abs(answer.theta))
        return (error > _ENOUGH * jnp.abs(found)).any() & has_values(answer.status)

    found = coefficients(problem, factor, answer)
    short = per_fit(is_short, rank, problem.shared, factor, answer, found)
    theta, mse, found = redo(
        short, _in_double_precision, (problem, factor, answer), (answer.theta, answer.mse, found)
    )
    return answer._replace(theta=theta, mse=mse), found


def _in_double_precision(problem: Problem, factor: Factor, answer: Answer) -> tuple[Array, Array, Array]:
    """Newton's steps with the gradient summed in double precision, and so toward the exact solution."""
    design, rank, intercept = problem.design, problem.rank, problem.design.intercept

    def terms(fixed: tuple, x: Array, b: Array, w: Array | None) -> tuple[Array, Array, Array]:
        shared, factor, answer, theta = fixed
        z = factor.row(Double.of(design.columns(shared, Double.of(x))), intercept)
        r = answer.residual(z, Double.of(b), theta, intercept)
        w = jnp.asarray(1 if w is None else w, float) * (1 / power_of_two(factor.weight))
        term = z * (r * w)
        # Rounded to the spacing of a number above their sum, the terms add up exactly in any order.
        largest = jnp.sqrt(answer.mse) + 1e-7 * answer.size(factor, intercept)
        grid = 16 * power_of_two(hstack(factor.norms, *[1.0] * intercept) * largest)
        coarse = (term.high + grid) - grid
        return jax.tree.map(
            lambda v: jnp.where(w > 0, v, 0), (coarse, (term.high - coarse) + term.low, w * r.high**2)
        )

    def stepped(
        factor: Factor, theta: Double, ridge: Array | None, coarse: Array, fine: Array, squares: Array
    ) -> tuple:
        unit = power_of_two(factor.weight)
        gradient = Double(coarse, fine) - theta * penalty(ridge, unit, factor.scale, intercept)
        added = penalty(ridge, factor.weight, factor.scale, intercept)
        share = unit / factor.weight
        step, mse, _ = _newton(factor, added, theta.high, gradient.high * share, squares * share)
        return theta + step, mse

    def step(i: Array, state: tuple[Double, Array]) -> tuple[Double, Array]:
        state, rows = in_loop(state, (problem.x, problem.b, problem.weights))
        sums = sum_rows(terms, rank, (problem.shared, factor, answer, state[0]), *rows)
        return select(i < steps, per_fit(stepped, rank, factor, state[0], problem.ridge, *sums), state)

    # Each step leaves about EPS times the condition number of the error before it.
    left = jnp.minimum(16 * EPS * per_fit(Factor.condition, rank, factor), 0.01)
    steps = jnp.maximum(jnp.ceil(-20 / jnp.log10(left)) - 1, 1)
    theta, mse = lax.fori_loop(0, steps.max().astype(int), step, (Double.of(answer.theta), answer.mse))
    found = per_fit(functools.partial(_public, design), rank, problem.shared, factor, answer, theta)
    return theta.high, mse, found.high + found.low
