"""Localise the spots in a simulated microscope image to a small part of a pixel.

python examples/spots.py
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage

import jaxfit


def spot(p, pixel):
    square = (pixel[0] - p["row"]) ** 2 + (pixel[1] - p["column"]) ** 2
    return p["height"] * jnp.exp(-square / (2 * p["width"] ** 2)) + p["background"]


rng = np.random.default_rng(0)
truth = np.mgrid[10:130:14, 10:130:14].reshape(2, -1).T + rng.uniform(-2, 2, (81, 2))
squares = ((np.indices((132, 132))[..., None] - truth.T[:, None, None]) ** 2).sum(0)
image = np.float32(rng.poisson(2 + (60 * np.exp(-squares / (2 * 1.3**2))).sum(-1)))

smooth = ndimage.gaussian_filter(image, 1)
peaks = np.argwhere((smooth == ndimage.maximum_filter(smooth, 7)) & (smooth > 15))
window = np.mgrid[-4:5, -4:5].reshape(2, -1).astype(np.int32)
counts = image[peaks[:, :1] + window[0], peaks[:, 1:] + window[1]]
start = {"row": 0, "column": 0, "width": 1, "height": counts.max(-1), "background": 1}
fit = jaxfit.fit_curve(spot, tuple(window), counts, start=start, noise="poisson")

found = peaks + np.stack([fit.params["row"], fit.params["column"]], -1)
error = np.linalg.norm(found[:, None] - truth, axis=-1).min(-1)
rms, expected = np.sqrt((error**2).mean() / 2), fit.stderr()[:, sorted(start).index("row")].mean()
print(f"{fit.ok.sum()} spots, with an error of {rms:.3f} pixels ({expected:.3f} expected)")

figure, ax = plt.subplots(figsize=(6, 6), layout="constrained")
ax.imshow(image, cmap="gray")
ax.plot(*found.T[::-1], "+", color="C3", markersize=5)
figure.savefig("spots.png")
