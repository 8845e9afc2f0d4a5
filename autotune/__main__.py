"""Runs the command line, as `python -m autotune`."""

from autotune.cli import main

main()
