"""The sitecustomize that starts the probe."""

import os
import subprocess
import sys

from autotune import paths


def test_the_probe_starts_in_a_deleted_working_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "deleted").mkdir()
    monkeypatch.chdir(folder)
    folder.rmdir()
    command = [sys.executable, "-c", "import sys; print('autotune.probe.hooks' in sys.modules)"]
    env = os.environ | {"PYTHONPATH": str(paths.PACKAGE / "probe/boot")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")
