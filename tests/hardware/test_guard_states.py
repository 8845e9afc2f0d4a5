"""Sequences of the guard's state machine, drawn at random. GUARD_SEQUENCES=10000 runs the full set."""

import os

from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test


def test_the_machine_ends_as_it_began_or_the_output_says_what_does_not(new_host):
    sequences = int(os.environ.get("GUARD_SEQUENCES", 300))
    options = settings(max_examples=sequences, stateful_step_count=8, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(new_host, settings=options)
