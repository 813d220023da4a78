"""Watch several optimisers walk down the loss D(r, theta) of a line to its minimum, D1 - R.

python examples/optimisers.py
"""

import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxfit

points = np.random.default_rng(0).standard_normal((200, 2)) @ [[2, 1], [-0.2, 0.4]] + [1, 1]
optimizers = {
    "momentum": optax.sgd(0.15, momentum=0.8),
    "gradient descent": optax.sgd(0.3),
    "Adam": optax.adam(0.15),
}
least = jaxfit.fit_line(points).mse
print(f"D1 - R = {least:.6f}")

figure, (surface, history) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
for i, (name, optimizer) in enumerate(optimizers.items()):
    descent = jaxfit.descend_line(points, optimizer=optimizer, start=(3, 0.7), steps=150)
    print(f"{name}: D = {descent.mse:.6f}")
    jaxfit.plot.descent(descent, points, ax=surface, surface=i == 0, label=name)
    history.semilogy(np.maximum(descent.history - least, 1e-15))
surface.legend()
history.set(xlabel="step", ylabel="$D - (D_1 - R)$")
figure.savefig("optimisers.png")
