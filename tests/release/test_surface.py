"""Nothing that release 0.1.0 offered may go: commands, flags, JSON keys, exit statuses and library signatures."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.release import surface

PINNED = Path(__file__).with_name("pinned")


@pytest.mark.parametrize("part", surface.PARTS)
def test_all_that_was_released_is_still_there(part):
    done = subprocess.run([sys.executable, surface.__file__, part], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    released = set((PINNED / f"{part}.txt").read_text().splitlines())
    assert released
    assert sorted(released - set(done.stdout.splitlines())) == []
