"""What the results of iterative fits share."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxfit._fit import Determined
from jaxfit._iterative.marquardt import Minimum


class Iterated(Determined):
    """A fit that was found by the Levenberg-Marquardt method."""

    steps: Array
    """How many steps were tried."""
    _root: Array
    """`P`, with `P Pt` the unit covariance."""

    @property
    def min_points(self) -> int:
        return self._root.shape[-1]

    def _unit_covariance(self) -> Array:
        return self._root @ self._root.T


def iterated_fields(
    found: Minimum, weight: Array, rows: Array, unit: Array, jacobian: Array
) -> dict[str, Any]:
    """The fields of an `Iterated` fit with errors in this `unit`. `jacobian` is of its parameters."""
    return {
        "status": found.status,
        "steps": found.steps,
        "mse": found.cost * unit * unit,
        "_root": jacobian @ found.root / unit,
        "_summary": jnp.array([weight, rows - found.free.sum(), unit, found.cost]),
    }
