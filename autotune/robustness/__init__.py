"""Checks whether a recommended setting holds across frameworks, or other variants of a job."""
