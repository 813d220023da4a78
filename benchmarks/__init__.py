"""Time jaxfit beside its peers: `python -m benchmarks --help`."""

import os

os.environ["EQX_ON_ERROR"] = "nan"  # Otherwise lineax raises on a degenerate set.
