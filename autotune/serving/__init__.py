"""Holds the setting that uses the fewest joules while an inference server keeps its latency limits."""
