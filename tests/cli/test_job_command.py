"""Options after a script's name that may be the script's own."""

from pathlib import Path

import pytest
from typer.main import get_command

from autotune.cli import app
from autotune.errors import InputError


def parse(line, command="run"):
    Path("train.py").write_text("parser.add_argument('--trials')")
    return get_command(app).commands[command].make_context(command, line.split()).params


@pytest.mark.parametrize("command", ["run", "measure", "sweep"])
def test_an_unknown_one_is_shown_in_its_right_place(command):
    with pytest.raises(InputError, match=rf"after `--`: {command} --json train.py -- --lr 0.1 --token '\*\*\*'$"):
        parse("--json train.py --lr 0.1 --token abcdef", command)


def test_a_misspelt_one_of_ours_is_still_recognised():
    with pytest.raises(InputError, match="Did you mean --objective"):
        parse("train.py --objectiv edp")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("train.py --name exp1 --output=preds.json", "--name and --output"),
        ("train.py --objective edp --trials 3", "--trials"),
        ("--name exp1 --trials 3 train.py --objective edp -- --output preds.json", None),
        ("mlp_jax --name exp1", None),
    ],
)
def test_one_that_both_may_have_stays_ours_with_a_word(capsys, line, named):
    assert {"exp1", 3} & set(map(parse(line).get, ("name", "trials")))
    said = capsys.readouterr().err
    assert f"takes {named} as its own" in said if named else not said
