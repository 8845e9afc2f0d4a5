"""Tunes one training that runs as several tasks, on one node or many."""
