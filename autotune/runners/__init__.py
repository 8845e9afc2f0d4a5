"""Measures one setting at a time: on a live machine, on a simulated one, or from a recorded sweep."""
