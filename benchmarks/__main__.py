"""Time jaxfit beside its peers. Times are in ms, with each answer's error against float64 in brackets."""

import argparse
import re

import jax

from benchmarks import geometry, nonlinear, outliers, regression, sums
from benchmarks.harness import COLUMNS, measure

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("pattern", nargs="?", default="", help="run the cases whose names match this expression")
parser.add_argument("--seconds", type=float, default=0.4, help="about how long to time each entry")
options = parser.parse_args()

print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
print("|", " | ".join(COLUMNS), "|\n|" + " --- |" * len(COLUMNS))
for module in geometry, regression, sums, nonlinear, outliers:
    for case in module.cases():
        if re.search(options.pattern, case.name):
            with jax.enable_x64("float64" in case.name):
                print("|", " | ".join(measure(case, options.seconds)), "|", flush=True)
