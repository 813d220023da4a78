"""Moments in the place of a table of rows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._interface.status import Status, has_values
from jaxfit._moments.gram import Sums
from jaxfit._numerics.derivatives import divide
from jaxfit._numerics.loops import per_fit
from jaxfit._numerics.rules import Function


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summary:
    """The clean float64 moments of each set of a batch. It answers what a `Table` would, without the rows."""

    weight: Array
    rows: Array
    mean: Array
    covariance: Array
    resolution: Array
    status: Array

    @property
    def rank(self) -> int:
        return self.status.ndim

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    def sums(self) -> Sums:
        """About the mean."""
        rows = jnp.where(self.status == Status.INVALID.value, -jnp.inf, self.rows)
        return Sums(
            self.weight, rows, jnp.zeros_like(self.mean), self.weight[..., None, None] * self.covariance
        )

    def mean_outer(self, pair: Function, shared: Any, weight: Array, status: Array) -> Array:
        """As `Table.mean_outer`. The mean product of affine functions needs only the first two moments."""

        def one(own: Summary, shared: Any, weight: Array, status: Array) -> Array:
            (u, v), (du, dv) = pair(shared, own.mean), jax.jacfwd(pair, 1)(shared, own.mean)
            share = jnp.where(has_values(status), divide(own.weight, weight), 0)
            return share * (jnp.outer(u, v) + du @ own.covariance @ dv.T)

        return per_fit(one, self.rank, self, shared, weight, status)
