"""One of two processes that fit a plane to points of which each holds half."""

import sys

import jax
import numpy as np

import jaxfit
from tests.support import assert_close, cloud, principal_axes

address, index = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address, initialization_timeout=120)
points = cloud(np.random.default_rng(0), (1000,), (3, 1, 0.01), offset=100).astype(np.float32)
mine = np.split(points, 2)[index]
sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,)), jax.P("rows"))
shared = jax.make_array_from_process_local_data(sharding, mine)

mean, _, axes = principal_axes(points)
assert_close(jaxfit.fit_plane(shared).normal.addressable_data(0), axes[2], 1e-7)
with jax.set_mesh(sharding.mesh):
    gradient = jax.grad(lambda points: jaxfit.fit_plane(points).mse)(shared)
assert_close(gradient.addressable_data(0), 2 * np.outer((mine - mean) @ axes[2], axes[2]) / 1000, 1e-6)
print("agreed")
