"""Solve a batch of linear problems: factor each design once, then correct each answer as far as it needs."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._interface.inputs import resolution
from jaxfit._interface.status import Status, flag
from jaxfit._moments.centre import Summed, summed
from jaxfit._moments.table import Table
from jaxfit._numerics.double import EPS
from jaxfit._numerics.loops import per_fit
from jaxfit._regression.methods import factorise
from jaxfit._regression.problem import Answer, Factor, Problem
from jaxfit._regression.refine import coefficients, polished, refined
from jaxfit._regression.system import Settings


class Solved(NamedTuple):
    """A batch of solutions. The factor has the batch shape of the design, which targets may share."""

    factor: Factor
    answer: Answer
    coefficients: Array
    """Those that users see."""
    root: Array
    """The factor's, bordered for an intercept."""
    total: Array
    """The mean square that `r_squared` compares with `answer.mse`."""


def solve(problem: Problem, method: str) -> Solved:
    """Solve each problem of a batch."""
    rank, intercept, has_rows = problem.rank, problem.design.intercept, problem.b is not None
    eps = resolution(problem.x) if has_rows and problem.design.can_round_to_collinear else EPS
    settings = Settings(method, intercept, eps)
    is_wide = has_rows and np.float64 in (problem.x.dtype, problem.b.dtype)
    is_shared = problem.is_shared
    factor, answer = factorise(
        problem.table(with_target=not is_shared), problem.ridge, problem.rcond, settings
    )
    if is_shared:
        targets = Table(problem.b, problem.weights, row=lambda _, b: b.astype(float)[None], core=1)
        answer = per_fit(_unsolved, rank, answer, summed(targets))
    if is_shared or method == "auto":
        precision = EPS if is_wide else float(np.finfo(np.float32).eps)
        answer = polished(problem, factor, answer, precision, 1 if settings.squares else 4, is_shared)
    if is_shared and method != "auto":  # Correction by the residual stops converging about here.
        answer = answer._replace(
            status=flag(answer.status, per_fit(Factor.condition, rank, factor) > 1e11, Status.DEGENERATE)
        )
    if is_wide and method == "auto":
        answer, found = refined(problem, factor, answer)
    else:
        found = coefficients(problem, factor, answer)
    root = factor.root
    if intercept:
        root = per_fit(lambda root: jnp.pad(root, (0, 1)) + np.diag([0] * len(root) + [1]), rank, root)
    total = answer.variance + jnp.where(factor.spans_constant, 0, answer.mean**2)
    return Solved(factor, answer, found, root, jnp.where(total > (4 * EPS * answer.mean) ** 2, total, 0))


def _unsolved(like: Answer, target: Summed) -> Answer:
    moments = target.centred()
    scale, status = moments.scale[0], jnp.maximum(like.status, moments.status)
    variance = jnp.maximum(moments.covariance[0, 0], 0)
    return Answer(jnp.zeros_like(like.theta), variance, scale, moments.mean[0] / scale, variance, status)
