"""Find the normals and curvature of a point cloud, and then a table and a mug in it.

    python examples/scene.py [cloud.xyz]

The file holds `x y z` in metres, seen from the origin. Without one, a scene is simulated.
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial import KDTree

import jaxfit


def simulated():
    """A table 30 cm below the sensor, the near side of a mug of radius 4 cm, and stray points."""
    rng = np.random.default_rng(0)
    table = rng.uniform([-0.25, 0.3, 0.55], [0.25, 0.3, 1.05], (8000, 3))
    angle, height = rng.uniform([0, 0.2], [np.pi, 0.3], (1500, 2)).T
    mug = np.stack([0.04 * np.cos(angle), height, 0.8 - 0.04 * np.sin(angle)], -1)
    points = np.vstack([table, mug, rng.uniform([-0.25, 0, 0.55], [0.25, 0.3, 1.05], (300, 3))])
    return points + rng.normal(0, 0.001, points.shape)


if len(sys.argv) < 2:
    print("No cloud was given, so this scene is simulated.")
points = np.float32(np.loadtxt(sys.argv[1]) if len(sys.argv) > 1 else simulated())

patches = jaxfit.fit_plane(points[KDTree(points).query(points, 24)[1]], toward=-points)
curvature = patches.variances[:, 2] / patches.variances.sum(-1)

table = jaxfit.ransac(jaxfit.fit_plane, points, key=jax.random.key(0), threshold=0.01)
# Residuals have the sign of the normal's side, and the sensor is above the table.
height = table.residuals(points) * np.sign(table.residuals(np.zeros((1, 3), np.float32)))
above = points[(height > 0.01) & (points[:, 2] < 1)]
mug = jaxfit.ransac(jaxfit.fit_cylinder, above, key=jax.random.key(0), threshold=0.003)
tilt = np.degrees(np.arccos(min(abs(mug.fit.axis @ table.fit.normal), 1)))
print(f"table: {table.inliers.sum()} of {len(points)} points, {table.fit.mse**0.5 * 1000:.1f} mm rms")
print(f"mug: radius {mug.fit.radius * 1000:.1f} mm, {tilt:.2f} degrees from upright")

figure = plt.figure(figsize=(12, 4), layout="constrained")
view, size = (points[:, :2] / points[:, 2:]).T * [[1], [-1]], 3e4 / len(points)
figure.add_subplot(131, title="normals", aspect="equal").scatter(
    *view, size, np.abs(patches.normal).clip(0, 1), linewidths=0
)
figure.add_subplot(132, title="curvature", aspect="equal").scatter(
    *view, size, curvature, linewidths=0, vmax=0.1
)
ax = jaxfit.plot.fit(mug, above, ax=figure.add_subplot(133, title="the mug", projection="3d"))
ax.view_init(-160, -20, vertical_axis="y")
ax.locator_params(nbins=3)
figure.savefig("scene.png")
