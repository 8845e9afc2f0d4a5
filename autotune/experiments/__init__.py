"""Measurements that are no search for the best setting: sweeps, technique comparisons, calibration, the self-test."""
