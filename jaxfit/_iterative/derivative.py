"""The derivatives of a minimum, from the condition that the gradient stays zero.

That condition's Jacobian is the true Hessian. The normal matrix lacks the errors times the model's curvature.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._iterative.marquardt import Bounds, Minimum
from jaxfit._iterative.objective import Objective
from jaxfit._numerics.derivatives import implicit, is_finite, known
from jaxfit._numerics.eigen import symmetric
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.triangular import cholesky, over_triangle


def vary(found: Minimum, objective: Objective, bounds: Bounds = None) -> Minimum:
    """The minimum, with its derivatives."""
    objective = objective.varied(found.status)
    rank, free = objective.rank, found.free > 0
    held = found.params if bounds is None else jnp.where(found.params <= bounds[0], *bounds)

    def gradient(params: Array, objective: Objective = objective, held: Array = held) -> Array:
        return jnp.where(free, objective.linearised(jnp.where(free, params, held), only="gradient"), 0)

    def curvature(direction: Array) -> Array:
        fixed = lax.stop_gradient((objective, held))
        return jax.jvp(lambda params: gradient(params, *fixed), (found.params,), (direction,))[1]

    def true_root(root: Array, free: Array, products: Array) -> Array:
        # In the root's basis the Hessian is near the identity, which stands in if this is no strict minimum.
        better = over_triangle(root, cholesky(symmetric(root.T @ products) + (1 - free) * np.eye(len(root))))
        return jnp.where(is_finite(better), better, root)

    root = per_fit(true_root, rank, found.root, found.free, jax.vmap(curvature, -1, -1)(found.root))
    params = implicit(gradient, found.params, lambda y: per_fit(lambda p, y: p @ (y @ p), rank, root, y))
    return vary_at(found._replace(params=jnp.where(free, params, known(found.params, held))), objective)


def vary_at(found: Minimum, objective: Objective) -> Minimum:
    """Give the cost and the root the derivatives that follow from those of the parameters and the data."""

    def moved(root: Array, normal: Array) -> Array:
        # The normal matrix is the identity in the root's basis, and its factor corrects the root as it moves.
        return known(root, over_triangle(root, cholesky(known(np.eye(len(root)), normal))))

    objective = objective.varied(found.status)
    normal = objective.linearised(found.params, found.root, only="normal")
    cost = known(found.cost, objective.linearised(found.params, only="cost"))
    return found._replace(cost=cost, root=per_fit(moved, objective.rank, found.root, normal))
