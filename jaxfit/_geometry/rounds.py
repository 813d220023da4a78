"""Spheres in a form that passes smoothly through planes, so that short arcs are well conditioned.

A sphere is the zero set of `P(z) = A |z|**2 + B . z + C`. With `N**2 = |B|**2 - 4 A C`, its radius is
`N / (2 |A|)`, and the signed distance of `z` is `2 P / (N + |grad P|)`, which holds at `A = 0` too.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit._numerics.derivatives import sqrt

FLATTEST = 1e-8
"""The least curvature, in units of the size of the set, that a centre and a radius can stand for."""


class Round(NamedTuple):
    """The spheres near `normal . lift(z, size) = 0`, by `d + 1` parameters that tilt and shift that plane."""

    normal: Array
    size: Array
    """The root mean square of `|z|`."""

    def coefficients(self, params: Array) -> tuple[Array, Array, Array, Array]:
        """`A`, `B`, `C` and `N`."""
        first, rest = self.normal[0], self.normal[1:]
        # Householder's reflection carries the tilt into the plane.
        along = rest @ params[:-1]
        a = (first - jnp.where(first < 0, -along, along)) * (0.5 / self.size)
        b = rest + params[:-1] - rest * (along * (1 / (1 + jnp.abs(first))))
        c = params[-1] - a * self.size**2
        return a, b, c, jnp.sqrt(b @ b - 4 * a * c)

    def distance(self, params: Array, z: Array) -> Array:
        a, b, c, n = self.coefficients(params)
        slope = 2 * a * z + b
        return 2 * ((a * z + b) @ z + c) / (n + sqrt(slope @ slope))

    def curvature(self, params: Array) -> Array:
        a, _, _, n = self.coefficients(params)
        return 2 * jnp.abs(a) / n

    def center_and_radius(self, params: Array) -> tuple[Array, Array]:
        a, b, c, n = self.coefficients(params)
        a = jnp.where(2 * jnp.abs(a) < FLATTEST * n, FLATTEST * n / 2, a)
        return -b / (2 * a), sqrt(b @ b - 4 * a * c) / (2 * jnp.abs(a))


def lift(z: Array, size: Array) -> Array:
    """For centred points, the plane fitted to these minimises `mean(P**2) / mean(|grad P|**2)`."""
    return jnp.append((z @ z) * (0.5 / size) - size / 2, z)


def through(center: Array, radius: Array, size: Array) -> tuple[Array, Round]:
    """The parameters and the chart of a sphere."""
    normal = jnp.append(2 * size, -2 * center)
    length = jnp.sqrt(normal @ normal)
    shift = (center @ center - radius**2 + size**2) / length
    return jnp.append(jnp.zeros(len(center)), shift), Round(normal / length, size)


def size_of(variance: Array) -> Array:
    return jnp.sqrt(jnp.where(variance > 0, variance, 1))
