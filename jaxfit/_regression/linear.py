"""What all linear fits share: their result, and the kernel that makes it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._fit import Regression
from jaxfit._interface.status import has_values
from jaxfit._kernel import Argument, Kernel, staged
from jaxfit._numerics.derivatives import divide, known, sqrt
from jaxfit._numerics.double import power_of_two
from jaxfit._numerics.eigen import decouple, diagonal
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.rules import Function
from jaxfit._numerics.svd import svd
from jaxfit._regression.derivative import vary
from jaxfit._regression.problem import Problem
from jaxfit._regression.solve import Solved, solve
from jaxfit._result import static


class LinearFit(Regression):
    """A model that is linear in its coefficients. `covariance()` is of `coef`, then any intercept."""

    coef: Array
    """The coefficients `(..., n)`."""
    rss: Array
    """The weighted sum of squared residuals."""
    r_squared: Array
    """The explained part of the target's variance or, if the model spans no constant, of its mean square."""
    rank: Array
    """The numerical rank of the design, with its intercept and ridge."""
    dof: Array
    """The number of rows that have weight, less the rank."""
    _root: Array
    """The inverse of the triangle of the design, for weights that sum to one."""
    _summary: Array
    """The total weight and the number of rows."""
    _ridge: Array | None
    """Over the total weight."""
    _bordered: bool = static(default=False)
    """Whether the last row of the root is an intercept's."""

    @property
    def min_points(self) -> int:
        return self._root.shape[-1]

    def singular_values(self) -> Array:
        """The singular values `(..., n)` of the weighted design, descending; those beyond its rank are zero.

        With an intercept, they are those of the centred design.
        """
        return _singular_values(self)

    def _reported(self, theta: Array) -> Array:
        """The parameters of `covariance()`, as a linear function of those of the root."""
        return theta

    def _columns(self, x: Array) -> Array:
        """One row of the design, in the parameters of the root."""
        raise NotImplementedError

    def _leverage(self, x: Array) -> Array:
        return self._sandwich(self._columns(x) @ self._root)

    def _noise(self) -> tuple[Array, Array, Array]:
        return self._summary[0], self.mse, self._summary[1] - self.rank

    def _unit_covariance(self) -> Array:
        return self._sandwich(jax.vmap(self._reported, 1, 1)(self._root))

    def _sandwich(self, root: Array) -> Array:
        """The unit covariance of linear functions of the parameters, from those functions of the root."""
        if self._ridge is None:
            return root @ root.T
        # A ridge shrinks the scatter too: with C = inv(G + ridge), the covariance is C G C.
        inverse = root @ self._root[: self.coef.shape[-1]].T
        return root @ root.T - self._ridge * inverse @ inverse.T


def _of_root(fit: LinearFit) -> Array:
    """The singular values of the design are the reciprocals of the root's."""
    clean, n = fit._opened(), fit.coef.shape[-1]
    root = clean._root[..., :n, :]
    unit = power_of_two(jnp.abs(lax.stop_gradient(root)).max((-2, -1)))
    root = root / unit[..., None, None]
    _, values, vectors = svd(lax.stop_gradient(root[..., :n]).mT)

    def one(fit: LinearFit, root: Array, unit: Array, values: Array, vectors: Array) -> Array:
        apart = jnp.abs(values[:, None] - values) > 1e-9 * (values[:, None] + values)
        turned = vectors @ root
        squares = diagonal(decouple(known(values**2 * np.eye(n), turned @ turned.T), apart)[1])
        kept = np.arange(n) < fit.rank - fit._bordered
        shrunk = 1 if fit._ridge is None else 1 - fit._ridge * unit * unit * squares
        return sqrt(fit._summary[0]) * sqrt(divide(shrunk, jnp.where(kept, squares, 0))) / unit

    found = jnp.sort(per_fit(one, fit.status.ndim, clean, root, unit, values, vectors))[..., ::-1]
    return jnp.where(has_values(fit.status)[..., None], found, lax.stop_gradient(fit.mse)[..., None])


_singular_values = Kernel(_of_root, (Argument("the fit", 0),))


def linear_kernel(pose: Callable[..., Problem], *arguments: Argument) -> Callable[[Function], Kernel]:
    """Make a kernel from `pose(*args, **options)` and a function of problem, solution and fields."""

    def find(*args: Any, method: str, **options: Any) -> Solved:
        return solve(pose(*args, **options), method)

    def move(solved: Solved, *args: Any, method: str, **options: Any) -> Solved:
        return vary(solved, pose(*args, **options))

    def decorate(result: Function) -> Kernel:
        @functools.wraps(result)
        def finish(solved: Solved, *args: Any, method: str, **options: Any) -> Any:
            problem = pose(*args, **options)
            return result(problem, solved, _fields(solved, problem))

        return staged(find, move, finish, *arguments)

    return decorate


def _fields(solved: Solved, problem: Problem) -> dict[str, Any]:
    factor, answer = solved.factor, solved.answer
    mse, alive = answer.mse * answer.scale * answer.scale, has_values(answer.status)
    scale = jnp.pad(
        factor.scale, [(0, 0)] * problem.rank + [(0, int(problem.design.intercept))], constant_values=1
    )
    ridge = problem.ridge
    if ridge is not None:
        ridge = divide(jnp.where(has_values(factor.status), ridge, 0), factor.weight)
    return {
        "status": answer.status,
        "mse": mse,
        "rss": mse * factor.weight,
        "r_squared": 1 - divide(answer.mse, solved.total),
        "rank": jnp.where(alive, factor.rank, 0).astype(jnp.int32),
        "dof": jnp.where(alive, jnp.clip(factor.rows - factor.rank, 0, 2**31 - 1), 0).astype(jnp.int32),
        "_root": solved.root / scale[..., None],
        "_summary": jnp.stack(jnp.broadcast_arrays(factor.weight, factor.rows), -1),
        "_ridge": ridge,
    }
