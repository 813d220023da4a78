"""A batch of linear least-squares problems, and the form that their solutions take.

Solvers work on the rows `z = column / scale - origin` and the target `t = b / scale - origin`, with weights
that sum to one. The origin is the mean if there is an intercept, which then becomes a last column of ones.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._moments.table import Table
from jaxfit._numerics.batches import batch_shape
from jaxfit._numerics.double import hstack


@dataclasses.dataclass(frozen=True)
class Design:
    """How a row of data gives the columns: here, as it stands. Methods also take `Double`s."""

    intercept: bool = False
    is_smooth: ClassVar[bool] = True
    """Whether the derivatives of the columns are finite wherever their values are."""
    can_round_to_collinear: ClassVar[bool] = True
    """Whether independent columns may be so only by the rounding of the data."""

    def columns(self, shared: Any, x: Any) -> Any:
        return x

    def coefficients(self, shared: Any, theta: Any) -> Any:
        """The coefficients that users see, from those of the columns. The map is linear."""
        return theta


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    x: Any
    b: Any
    """`None` if `x` is the `Summary` of the columns and the target."""
    weights: Array | None
    shared: Any
    ridge: Array | None
    rcond: Array | None
    design: Design = dataclasses.field(metadata={"static": True})

    @property
    def rank(self) -> int:
        """The number of batch axes."""
        return self.x.rank if self.b is None else self.b.ndim - 1

    @property
    def is_shared(self) -> bool:
        """Whether several targets share one design, weights and all."""
        return batch_shape(dataclasses.replace(self, b=None), self.rank) != batch_shape(self, self.rank)

    def table(self, with_target: bool = True) -> Any:
        """The columns, and then the target or, in its place, ones."""
        if self.b is None:
            return self.x
        b = self.b if with_target else jnp.ones((1,) * self.rank + self.b.shape[-1:], self.b.dtype)
        return Table(
            (b, self.x), self.weights, self.shared, self._row, core=1, is_smooth=self.design.is_smooth
        )

    def _row(self, shared: Any, data: tuple[Array, Array]) -> Array:
        return jnp.append(self.design.columns(shared, data[1].astype(float)), data[0].astype(float))


class Factor(NamedTuple):
    """What one design has to say, whatever the target."""

    weight: Array
    rows: Array
    scale: Array
    origin: Array
    norms: Array
    """Of the columns `z`, with the ridge."""
    root: Array
    """`P`, with `P Pt` the pseudoinverse of `mean(w outer(z, z))` plus the ridge."""
    null: Array
    """The projector onto the null space, scaled as `P Pt` is."""
    rank: Array
    spans_constant: Array
    status: Array

    def condition(self) -> Array:
        """A bound on the condition number of the columns scaled to one length."""
        return jnp.sqrt(((self.norms[:, None] * self.root) ** 2).sum())

    def row(self, columns: Any, intercept: bool) -> Any:
        """`z`."""
        z = columns * (1 / self.scale)
        return hstack(z - self.origin, 1.0) if intercept else z

    def solve(self, gradient: Array) -> Array:
        """Apply the pseudoinverse of the normal matrix."""
        n = len(self.root)
        return jnp.append(self.root @ (gradient[:n] @ self.root), gradient[n:])


class Answer(NamedTuple):
    """The solution for one target."""

    theta: Array
    """The coefficients of `z`."""
    mse: Array
    """Of `t`."""
    scale: Array
    mean: Array
    variance: Array
    """Like the mean, of `b / scale`."""
    status: Array

    def residual(self, z: Any, b: Any, theta: Any, intercept: bool) -> Any:
        """`t - z . theta`."""
        return b * (1 / self.scale) - (self.mean if intercept else 0.0) - (z * theta).sum()

    def size(self, factor: Factor, intercept: bool) -> Array:
        """The size of the terms that cancel in a residual."""
        target = jnp.sqrt(self.variance if intercept else self.variance + self.mean**2)
        return target + factor.norms @ jnp.abs(self.theta[: len(factor.norms)])


def penalty(ridge: Array | None, weight: Array, scale: Array, pad: bool) -> Array:
    """What the ridge adds to the diagonal of the normal matrix, and then a zero if `pad`."""
    added = jnp.zeros(scale.shape)
    if ridge is not None:
        usable = (ridge >= 0) & (ridge < jnp.inf) & (weight > 0)
        added = jnp.where(usable, ridge, 0) / jnp.where(usable, weight, 1) / scale / scale
    return jnp.append(added, 0) if pad else added


def unscaled(factor: Factor, answer: Answer, theta: Any, intercept: bool) -> Any:
    """The coefficients of the columns, and then the prediction at the origin of the rows."""
    n = len(factor.scale)
    slopes = theta[:n] * (answer.scale / factor.scale)
    return hstack(slopes, (theta[n] + answer.mean) * answer.scale) if intercept else slopes


def public(design: Design, shared: Any, origin: Array, theta: Any) -> Any:
    """The coefficients that users see, from `unscaled` ones and the origin in the data's units."""
    if design.intercept:
        return hstack(theta[:-1], theta[-1] - (theta[:-1] * origin).sum())
    return design.coefficients(shared, theta)
