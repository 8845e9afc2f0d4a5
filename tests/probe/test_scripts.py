"""Scripts as people lay them out."""

import os
import venv

import pytest

from tests.conftest import cli_json

MAIN = """
import argparse, builtins, multiprocessing, autotune
from helper import square
if __name__ == "__main__":
    parser = argparse.ArgumentParser(); parser.add_argument("--trials", type=int)
    assert builtins.customised
    with multiprocessing.get_context("spawn").Pool(1) as spawned, multiprocessing.get_context("fork").Pool(1) as forked:
        for n in range(parser.parse_args().trials):
            autotune.step(spawned.apply(square, [forked.apply(square, [n])]))
"""


@pytest.mark.parametrize("how", ["script", "module", "other environment"])
def test_siblings_arguments_multiprocessing_and_an_own_sitecustomize(tmp_path, how):
    (folder := tmp_path / "my project").mkdir()
    (folder / "train it.py").write_text(MAIN)
    (folder / "train.py").write_text(MAIN)
    (folder / "helper.py").write_text("def square(n): return n * n")
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customised = True")
    venv.create(tmp_path / "bare")
    env = (
        os.environ
        | {"PYTHONPATH": str(tmp_path)}
        | ({"VIRTUAL_ENV": str(tmp_path / "bare")} if how != "script" else {})
    )
    target = ["--", tmp_path / "bare/bin/python", "-m", "train"] if how == "module" else [folder / "train it.py", "--"]
    assert cli_json("measure", *target, "--trials", 7, env=env, cwd=folder if how == "module" else None)["steps"] == 7
