"""The models of NIST's nonlinear regression sets, and a reader for their files."""

import re

import jax.numpy as jnp
import numpy as np


def peak(height, centre, width, x):
    return height * jnp.exp(-(((x - centre) / width) ** 2))


def wave(period, cos, sin, x):
    return cos * jnp.cos(2 * np.pi * x / period) + sin * jnp.sin(2 * np.pi * x / period)


def rational(b, x):
    half = len(b) // 2 + 1
    return sum(b[k] * x**k for k in range(half)) / (1 + sum(c * x**k for k, c in enumerate(b[half:], 1)))


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD Misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Chwirut1 Chwirut2": lambda b, x: jnp.exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": lambda b, x: b[0] + wave(12, *b[1:3], x) + wave(*b[3:6], x) + wave(*b[6:], x),
    "Eckerle4": lambda b, x: b[0] / b[1] * jnp.exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1 Gauss2 Gauss3": lambda b, x: b[0] * jnp.exp(-b[1] * x) + peak(*b[2:5], x) + peak(*b[5:], x),
    "Hahn1 Thurber": rational,
    "Kirby2": rational,
    "Lanczos1 Lanczos2 Lanczos3": lambda b, x: sum(b[k] * jnp.exp(-b[k + 1] * x) for k in (0, 2, 4)),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * jnp.exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * jnp.exp(-x * b[3]) + b[2] * jnp.exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * jnp.exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + jnp.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / np.pi,
}
"""Sets that share a model are fitted as one padded batch."""


def read(folder, name):
    """The rows `(y, *x)`, and for each parameter its two starts, its value and its standard error."""
    path = folder / "nist_nls" / f"{name}.dat"
    rows = np.loadtxt(path, skiprows=60)
    if name == "Nelson":
        rows[:, 0] = np.log(rows[:, 0])
    return rows, np.loadtxt(re.findall(r"^ *b\d+ *=(.*)", path.read_text(), re.MULTILINE))
