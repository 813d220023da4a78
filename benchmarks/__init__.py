"""Time jaxfit beside its peers: `python -m benchmarks --help`."""
