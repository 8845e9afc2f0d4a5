"""Finds a running job's steps, and measures its pace, power and counters in windows."""
