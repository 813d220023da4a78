"""The obvious JAX code for one set, which users would `vmap`. Each takes the data, then weights or `None`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.regression import by_qr


def mean(x, w):
    return jnp.average(x, 0, w)


def covariance(x, w):
    x = x - mean(x, w)
    return x.T @ x / len(x) if w is None else (x.T * w) @ x / w.sum()


def marquardt(errors, params, w, steps):
    """A fixed number of damped steps. Returns the parameters and their mean squared error."""

    def step(carry, _):
        params, damping, cost = carry
        jacobian = jax.jacfwd(errors)(params)
        weighted = jacobian.T if w is None else jacobian.T * w
        normal = weighted @ jacobian
        trial = params - jnp.linalg.solve(
            normal + damping * jnp.diag(jnp.diag(normal)), weighted @ errors(params)
        )
        new = mean(errors(trial) ** 2, w)
        return (
            jnp.where(new < cost, trial, params),
            damping * jnp.where(new < cost, 0.1, 10),
            jnp.fmin(new, cost),
        ), None

    cost = mean(errors(params) ** 2, w)
    return jax.lax.scan(step, (params, 1e-3 + 0 * cost, cost), length=steps)[0][::2]


def descent(points, w=None, steps=30):
    """Gradient descent on a line's `(r, theta)`."""
    optimizer, start = optax.sgd(0.1), jnp.ones(2, points.dtype)

    def loss(line):
        return mean((points @ jnp.array([jnp.cos(line[1]), jnp.sin(line[1])]) - line[0]) ** 2, w)

    def step(carry, _):
        update, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], update), state), None

    line = jax.lax.scan(step, (start, optimizer.init(start)), length=steps)[0][0]
    return line, loss(line)


def sphere(points, w=None, steps=3):
    """Taubin's fit, and then steps on the distances."""
    z = points - mean(points, w)
    squares = (z * z).sum(-1)
    size = 2 * jnp.sqrt(mean(squares, w))
    a, *b = jnp.linalg.eigh(covariance(jnp.column_stack([squares / size, z]), w))[1][:, 0]
    center = -jnp.array(b) * size / (2 * a)
    start = jnp.append(center, jnp.sqrt(center @ center + size**2 / 4))
    return marquardt(lambda p: jnp.linalg.norm(z - p[:-1], axis=-1) - p[-1], start, w, steps)


def ellipse(points, w=None, steps=4):
    """An algebraic conic, and then steps on the distances, which Newton's method finds."""
    x, y = (points - mean(points, w)).T
    design = jnp.stack([x * x, x * y, y * y, x, y], -1)
    a, b, c, *linear = conic = jnp.linalg.eigh(covariance(design, w))[1][:, 0]
    quadric = jnp.array([[a, b / 2], [b / 2, c]])
    center = jnp.linalg.solve(quadric, -jnp.array(linear) / 2)
    values, axes = jnp.linalg.eigh(quadric / (mean(design @ conic, w) + center @ quadric @ center))

    def errors(p):
        cos, sin, (a, b) = jnp.cos(p[4]), jnp.sin(p[4]), p[2:4]
        u, v = cos * (x - p[0]) + sin * (y - p[1]), cos * (y - p[1]) - sin * (x - p[0])
        t = jnp.arctan2(a * v, b * u)
        for _ in range(2):
            cos, sin = jnp.cos(t), jnp.sin(t)
            gap = a * a - b * b
            t -= (gap * cos * sin - u * a * sin + v * b * cos) / (
                gap * (cos**2 - sin**2) - u * a * cos - v * b * sin
            )
        cos, sin = jnp.cos(t := jax.lax.stop_gradient(t)), jnp.sin(t)
        return ((u - a * cos) * b * cos + (v - b * sin) * a * sin) / jnp.hypot(b * cos, a * sin)

    return marquardt(
        errors, jnp.hstack([center, values**-0.5, jnp.arctan2(axes[1, 0], axes[0, 0])]), w, steps
    )


def cylinder(points, w=None, steps=10, more=0):
    """From each principal axis, and so many `more` random directions."""
    z = (points - mean(points, w)) @ jnp.linalg.eigh(covariance(points, w))[1]

    def along(z):
        def errors(p):
            axis, offsets = jnp.append(p[3:], 1), z - jnp.append(p[:2], 0)
            return jnp.linalg.norm(jnp.cross(offsets, axis), axis=-1) / jnp.linalg.norm(axis) - p[2]

        return marquardt(errors, jnp.pad(sphere(z[:, :2], w, 0)[0], (0, 2)), w, steps)

    turns = np.linalg.qr(np.random.default_rng(0).standard_normal((more, 3, 3)))[0]
    starts = jnp.stack([*(jnp.roll(z, k, -1) for k in range(3)), *(z @ turn for turn in turns)])
    params, costs = jax.vmap(along)(starts)
    if more:  # Run again alone, the best takes no NaN gradient from a start that diverged.
        return along(starts[jnp.nanargmin(costs)])
    return params[jnp.nanargmin(costs)], jnp.nanmin(costs)


def york(points, sigma, w=None, steps=5):
    """York's iteration on the slope. Returns it, and its mean square weighted deviation."""
    (x, y), (vx, vy) = points.T, sigma.T**2 / (1 if w is None else w + np.float32(1e-12))
    slope = covariance(points, w)[0, 1] / covariance(points, w)[0, 0]
    for _ in range(steps):
        weight = 1 / (vy + slope**2 * vx)
        u, v = x - mean(x, weight), y - mean(y, weight)
        lever = weight * weight * (u * vy + slope * v * vx)
        slope = (lever * v).sum() / (lever * u).sum()
    return slope, (weight * (v - slope * u) ** 2).sum() / (len(x) - 2)


def align(source, target, w=None):
    """Kabsch's rotation, and its mean squared error."""
    a, b = source - mean(source, w), target - mean(target, w)
    u, _, v = jnp.linalg.svd((b.T if w is None else b.T * w) @ a, full_matrices=False)
    rotation = u.at[:, -1].multiply(jnp.linalg.det(u @ v)) @ v
    return rotation, mean(((b - a @ rotation.T) ** 2).sum(-1), w)


def huber(a, b, w=None, steps=10):
    """Reweighted QR, with the median error for its scale."""
    root = jnp.ones_like(b) if w is None else jnp.sqrt(w)

    def solve(factors):
        return by_qr(a * factors[:, None], b * factors)

    def step(coef, _):
        errors = root * jnp.abs(b - a @ coef)
        limit = 1.345 / 0.67449 * jnp.nanmedian(jnp.where(root > 0, errors, jnp.nan))
        return solve(root * jnp.sqrt(limit / jnp.maximum(errors, limit))), None

    return None, jax.lax.scan(step, solve(root), length=steps)[0]


def ransac(points, w=None, trials=16, threshold=0.1):
    """The best of some lines through two points, and two refits. Returns the inliers and their `mse`."""
    w = jnp.ones(len(points), points.dtype) if w is None else w
    p, q = points[jax.random.choice(jax.random.key(0), len(w), (2, trials), p=1.0 * (w > 0))]
    normals = (q - p)[:, ::-1] * jnp.array([1, -1]) / jnp.linalg.norm(q - p, axis=-1, keepdims=True)
    errors = normals @ points.T - (normals * p).sum(-1, keepdims=True)
    errors = jax.lax.stop_gradient(errors[jnp.nanargmin(jnp.minimum(errors**2, threshold**2) @ w)])
    for _ in range(2):
        used = w * (jnp.abs(errors) <= threshold)
        variances, axes = jnp.linalg.eigh(covariance(points, used))
        errors = (points - mean(points, used)) @ axes[:, 0]
    return used > 0, variances[0]


def moments(points, w=None):
    return mean(points, w), covariance(points, w)


def _from_totals(total, points, w):
    """Means and covariances from raw sums, which lose all their digits to an offset."""
    w = jnp.ones(len(points), points.dtype) if w is None else w
    weight = total(w)[:, None]
    means = total(w[:, None] * points) / weight
    squares = total(w[:, None, None] * points[:, None] * points[..., None]) / weight[..., None]
    return means, squares - means[:, None] * means[..., None]


def rolling(points, w=None, window=16):
    def total(x):
        sums = jnp.cumsum(x, 0)
        return sums.at[window:].add(-sums[:-window])

    return _from_totals(total, points, w)


def grouped(points, w, groups, count):
    return _from_totals(lambda x: jax.ops.segment_sum(x, groups, count), points, w)
