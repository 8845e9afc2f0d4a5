"""The manual's commands work: all of them parse, and the walk-throughs run as they are written."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from autotune import cli
from autotune.cli.help import EXAMPLES
from tests.cluster.conftest import slurm  # noqa: F401
from tests.conftest import has_own_traceback

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "studies/README.md"]
# The walk-throughs' searches and trainings are cut short. Nothing else is changed.
SHORTER = {
    r"(autotune run) ": r"\1 --trials 3 --space gpu ",
    r"range\(6000\)|range\(20000\)": "range(3000)",
    r"(max_steps|epochs)=\d+": r"\1=3",
}


def blocks(page, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands_in(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    lines += [line[2:] for block in blocks(page, "console") for line in block.splitlines() if line.startswith("$ ")]
    lines += re.findall(r"^Exec\w+=\S*/(autotune .*)", page.read_text(), re.MULTILINE)
    words = (shlex.split(re.split(" > | && ", line)[0], comments=True) for line in lines)
    return [each[each.index("autotune") + 1 :] for each in words if "autotune" in each]


def parse(words):
    command = typer.main.get_command(cli.app)
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    assert command.name in {*(name for task in EXAMPLES.values() for name in task), "list", "copy", "fleet"}, words
    return command.make_context(command.name, list(words))


def test_every_command_in_the_manual_and_the_help_parses():
    examples = [shlex.split(line) for task in EXAMPLES.values() for line in task.values()]
    commands = [words for page in PAGES for words in commands_in(page)]
    assert len(commands) > 40
    for words in (*commands, *examples):
        parse(words)
    with pytest.raises(Exception, match="--no-such-flag"):
        parse(["report", "--no-such-flag"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path


def shortened(text):
    for pattern, replacement in SHORTER.items():
        text = re.sub(pattern, replacement, text)
    return text


def follow(name):
    """Write a walk-through's files, run its commands, and return their output."""
    page, outputs = ROOT / f"docs/walkthroughs/{name}.md", []
    for file, code in re.findall(r"^`(\w+\.py)`[^\n]*\n\n```python\n(.*?)^```", page.read_text(), re.M | re.S):
        Path(file).write_text(shortened(code))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for line in re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE):
        done = subprocess.run(shortened(line), shell=True, env=env, capture_output=True, text=True)
        assert done.returncode == 0 and not has_own_traceback(done.stderr), (line, done.stderr)
        assert "not tun" not in done.stderr
        outputs.append(done.stdout)
    return outputs


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs TORCH=1")
def test_the_walk_through_for_pytorch():
    found, choices, real_run, _ = follow("pytorch")
    assert "simulated" in found and "least energy" in choices and real_run == "done\n"


def test_the_walk_through_for_jax():
    found, why, _, _ = follow("jax")
    assert "simulated" in found and "What to do" in why and "GPU-hours" in Path("report.html").read_text()


def test_the_walk_through_for_slurm(slurm):  # noqa: F811
    _, listing, lines = follow("slurm")
    assert "solver-edp" in listing and "#SBATCH" in lines
