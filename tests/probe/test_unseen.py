"""The probe cannot be seen: each script under unseen/ prints the same with it as without it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.job.listener import ProbeListener, with_probe

SCRIPTS = Path(__file__).with_name("unseen")
NEWER = Path(__file__).parents[2] / ".venv/newer/bin/python"
NATIVE_LOG = re.compile(r"^([IWEF]\d{4} |\d{4}-\d\d-\d\d ).*\n", re.MULTILINE)  # with times and process ids
QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3"}
CASES = [
    *((sys.executable, script) for script in ("plain", "with_jax", "with_torch", "with_tensorflow")),
    *((NEWER, script) for script in ("plain", "with_jax")),
]


@pytest.mark.parametrize(("python", "script"), CASES, ids=lambda each: "newer" if each == NEWER else Path(each).name)
def test_a_script_does_the_same_with_the_probe(python, script):
    if script == "with_torch":
        pytest.importorskip("lightning_utilities", reason="the PyTorch tests need `make test TORCH=1`")
    if not Path(python).exists() and not os.environ.get("REQUIRE_SERVERS"):
        pytest.skip("needs `make test NEWER_PYTHON=python3.12`")
    listener, env = ProbeListener(), os.environ | {"CUDA_VISIBLE_DEVICES": "1,0", "PYTHONHASHSEED": "0"} | QUIET
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [python, SCRIPTS / f"{script}.py"]
    both = [subprocess.Popen(command, env=each, **options) for each in (env, with_probe(env, listener.listen()))]
    (alone, alone_errors), (probed, probed_errors) = (process.communicate() for process in both)
    listener.wait_for_readers()
    listener.close()
    assert [process.returncode for process in both] == [0, 0], alone_errors + probed_errors
    assert (probed, NATIVE_LOG.sub("", probed_errors)) == (alone, NATIVE_LOG.sub("", alone_errors))
    assert script == "plain" or "call" in {event.kind for event in listener.events}


def test_a_scripts_own_module_of_our_name_stays_its_own(tmp_path):
    (tmp_path / "autotune.py").write_text("KERNELS = 3")
    (tmp_path / "job.py").write_text("import autotune; print(autotune.KERNELS)")
    assert subprocess.check_output([sys.executable, "job.py"], env=with_probe(os.environ, "nowhere")) == b"3\n"
