"""Predicts time and power at every setting from the first window, and updates with each trial."""
