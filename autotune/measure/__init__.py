"""Runs a job, finds its steps, and measures its pace, power and counters."""
