"""A job's traceback may be quoted in an error. One of autotune's own fails every test of the command line."""

from pathlib import Path

import pytest

from tests.conftest import cli


def test_a_jobs_traceback_is_an_expected_failure():
    Path("broken.py").write_text("raise RuntimeError('no data')")
    assert "Traceback" in cli("measure", "--simulate", "a100", "broken.py", status=1).stderr


def test_a_crash_is_not(tmp_path):
    (tmp_path / "typer.py").write_text("raise RuntimeError('a bug')")  # `python -m` imports from the working directory
    with pytest.raises(AssertionError, match="a bug"):
        cli("--version", status=1, cwd=tmp_path)
