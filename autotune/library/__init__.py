"""Whole tunings: the calls that a training script makes, and the work behind `autotune run` and `exec --tune`.

In a script's calls, trouble is one warning, never an exception, unless `strict`.
"""
