"""Train a small network to weight points, so that a line fit through them ignores clutter.

    python examples/clutter.py

No point is labelled. The only signal is the error of the fitted line, which flows back through the fit.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxfit

LENGTH, NEIGHBOURS, HIDDEN = 48, 5, 16


def scenes(rng, count):
    """Lines among clutter, padded to one length. Some sets are empty."""
    theta = rng.uniform(0, np.pi, (count, 1))
    normal = np.stack([np.cos(theta), np.sin(theta)], -1)
    direction = np.stack([-np.sin(theta), np.cos(theta)], -1)
    line = (
        rng.uniform(-1, 1, (count, LENGTH, 1)) * direction + rng.normal(0, 0.01, (count, LENGTH, 1)) * normal
    )
    points = np.where(rng.random((count, LENGTH, 1)) < 0.6, line, rng.uniform(-1.5, 1.5, line.shape))
    sizes = rng.integers(LENGTH // 2, LENGTH + 1, (count, 1)) * (rng.random((count, 1)) > 0.05)
    return np.float32(points), np.arange(LENGTH) < sizes, np.float32(theta[:, 0])


def features(points, mask):
    """How close and how straight each point's neighbourhood is."""
    gaps = np.where(mask[:, None], np.linalg.norm(points[:, :, None] - points[:, None], axis=-1), 9)
    near = np.take_along_axis(points[:, None], np.argsort(gaps)[..., :NEIGHBOURS, None], 2)
    return jnp.log(jaxfit.fit_plane(near).variances + 1e-6) / 4 + 1.5


def weigh(params, features, mask):
    return jax.nn.sigmoid(jnp.tanh(features @ params["in"] + params["bias"]) @ params["out"]) * mask


def error(weights, points, theta):
    """Sine squared, since theta itself jumps from pi to 0 at a vertical line."""
    fit = jaxfit.fit_line(points, weights)
    return (jnp.sin(fit.filled(0.0).theta - theta) ** 2).mean(where=fit.ok)


@jax.jit
def train(params, state, points, mask, theta, features):
    gradient = jax.grad(lambda params: error(weigh(params, features, mask), points, theta))(params)
    update, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, update), state


rng, optimizer = np.random.default_rng(0), optax.adam(0.05)
params = {"in": rng.normal(size=(2, HIDDEN)), "bias": np.zeros(HIDDEN), "out": np.zeros(HIDDEN)}
state, (points, mask, theta) = optimizer.init(params), scenes(rng, 512)
inputs = features(points, mask)
for _ in range(300):
    params, state = train(params, state, points, mask, theta, inputs)

points, mask, theta = scenes(rng, 512)
weights = weigh(params, features(points, mask), mask)
for name, w in ("unweighted", np.float32(mask)), ("learned", weights):
    print(f"{name}: held-out error of {np.degrees(np.arcsin(error(w, points, theta) ** 0.5)):.2f} degrees")

figure, axes = plt.subplots(1, 3, figsize=(10, 3.6), layout="constrained")
for ax, i in zip(axes, np.flatnonzero(mask.any(-1))):
    for w, color, name in (np.float32(mask[i]), "C3", "unweighted"), (weights[i], "C1", "learned"):
        fit = jaxfit.fit_line(points[i], w)
        ax.axline(fit.centroid, fit.centroid + fit.direction, color=color, label=name)
    dots = ax.scatter(
        *points[i, mask[i]].T, c=weights[i][mask[i]], cmap="Blues", vmin=0, vmax=1, edgecolors="0.5", zorder=3
    )
    ax.set(xlim=(-1.6, 1.6), ylim=(-1.6, 1.6), aspect="equal")
axes[0].legend()
figure.colorbar(dots, ax=axes, label="learned weight")
figure.savefig("clutter.png")
