"""Knobs, meters and the guard. The guard runs this package with the standard library and pynvml alone."""
