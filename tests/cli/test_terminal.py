"""What a user sees and may type: progress, help, errors as JSON, durations, and the names of studies."""

import json
import os
import pty
import re
import sys

import pytest
import typer

from autotune import cli as command_line
from autotune.cli import console
from autotune.cli.help import EXAMPLES
from autotune.errors import InputError
from autotune.measure.change import Change, Ratio
from autotune.progress import Update, roughly
from autotune.store.recommendation import Recommendation
from autotune.store.records import Identity
from autotune.store.results import Candidate
from autotune.units import counted, quantity
from tests.conftest import cli
from tests.fakes.virtual import World, tune_in

SHOWS_PROGRESS = """
import time
from autotune.cli.console import result, say
from autotune.progress import Update
say(Update("Searching 9 settings.", phase="Searching [bold]", left_s=42))
say(Update("trial 2", best="Best so far: EDP -9%", is_detail=True))
say("Warning: mind [red]this")
time.sleep(0.6)
result("Headline\\n  autotune exec " + "x" * 100, {}, False, has_headline=True)
"""


def progress_of_a_tuning(store, capsys, **verbosity):
    said, terminal = [], console.Terminal()
    vars(terminal).update(verbosity)
    tune_in(World(), store, said=said)
    for line in (*said, "Warning: something."):
        terminal.say(line)
    return capsys.readouterr().err.splitlines()


def test_without_a_terminal_progress_is_a_few_plain_lines(store, capsys):
    lines = progress_of_a_tuning(store, capsys)
    assert [line.split()[0] for line in lines] == ["Counting", "Searching", "Confirming", "Warning:"]


def test_verbose_shows_each_window_and_quiet_only_warnings(store, capsys):
    assert sum(line.startswith("check") for line in progress_of_a_tuning(store, capsys, is_verbose=True)) >= 8
    assert progress_of_a_tuning(store, capsys, is_quiet=True) == ["Warning: something."]


def test_a_long_silence_is_broken_by_the_status(capsys, monkeypatch):
    monkeypatch.setattr(console, "_LONGEST_SILENCE_S", -1)
    console.Terminal().say(Update("trial 2", phase="Searching", best="Best so far: A", left_s=-1, is_detail=True))
    assert capsys.readouterr().err == "Searching. Best so far: A\n"


@pytest.mark.parametrize("colour", [True, False])
def test_a_terminal_gets_a_live_view_and_whole_commands(monkeypatch, colour):
    for name in ("NO_COLOR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    env = {"TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"} | ({} if colour else {"NO_COLOR": "1"})
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    chunks = []
    pty.spawn([sys.executable, "-c", SHOWS_PROGRESS], lambda fd: chunks.append(os.read(fd, 9999)) or chunks[-1])
    shown = b"".join(chunks).decode()
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown)
    assert "Searching [bold]  about 40 s left" in text and "Best so far: EDP -9%" in text and "mind [red]this" in text
    assert "trial 2" not in text and "9 settings" not in text and "x" * 100 in text
    assert bool(re.search(r"\x1b\[3\dm", shown)) == colour


def test_a_terminal_breaks_no_word_of_a_row_or_of_a_line_before_the_view(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    script = (
        "from autotune.cli.console import result, say; say('`a' + ' b' * 50 + '`'); say('early words ' * 9); "
        "result('Headline\\n  setting    ' + 'gpu_cap_w=225 ' * 9 + '\\nUse:\\n  run' + ' it' * 40, {}, False, "
        "has_headline=True)"
    )
    chunks = []
    pty.spawn([sys.executable, "-c", script], lambda fd: chunks.append(os.read(fd, 9999)) or chunks[-1])
    quoted, *lines, command = re.sub(r"\x1b\[[\d;?]*\w", "", b"".join(chunks).decode()).splitlines()
    assert len(quoted) == 103 and max(map(len, lines)) <= 80 and command == "  run" + " it" * 40
    assert (" ".join(lines).count("gpu_cap_w=225"), " ".join(lines).count("words")) == (9, 9)


def test_help_lists_every_command_by_task_with_its_whole_summary():
    commands = typer.main.get_command(command_line.app).commands
    assert sorted(name for task in EXAMPLES.values() for name in task) == sorted(commands)
    text = " ".join(cli("-h").stdout.split())
    assert all(command.help in text for command in commands.values()) and all(task in text for task in EXAMPLES)
    assert "autotune studies show resnet" in cli("studies", "show", "-h").stdout


def test_help_loads_nothing_heavy_and_the_shell_completes():
    loaded = cli("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert not re.search(r"\| +(numpy|pydantic|optuna|rich)$", loaded, re.MULTILINE)
    asking = {"_AUTOTUNE_COMPLETE": "complete_bash", "COMP_WORDS": "autotune run --objective e", "COMP_CWORD": "3"}
    assert cli(env=os.environ | asking).stdout.split() == ["edp", "ed2p", "energy"]


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["report", "--json", "nothing"], 2, "no study"),
        (["report", "--json", "--wrong"], 2, "--wrong"),
        (["studies", "delete", "--json"], 2, "STUDY"),
        (["exec", "--json", "--tune", "--", "no-such-program"], 127, "not found"),
    ],
)
def test_with_json_an_error_is_a_document_too(words, status, cause):
    document = json.loads(cli(*words, status=status).stdout)
    assert document["status"] == status and cause in document["error"]


def test_the_jobs_own_json_flag_is_not_ours():
    assert cli("exec", "nothing.json", "--", "true", "--json", status=2).stdout == ""


@pytest.mark.parametrize(
    ("written", "unit", "amount"),
    [
        *[("00:20:00", "s", 1200), ("1-02:00:30", "s", 93630), ("1h30m", "s", 5400), ("2 min 5 s", "s", 125)],
        *[("10m", "s", 600), ("300ms", "s", 0.3), ("1.5h", "s", 5400), ("1MW", "W", 1e6), ("1.5 kW", "W", 1500)],
    ],
)
def test_amounts_as_people_write_them(written, unit, amount):
    assert quantity(written, unit, "it") == amount


@pytest.mark.parametrize(("written", "unit"), [("20:00", "s"), ("1:99:00", "s"), ("", "s"), ("250000mW", "W")])
def test_an_amount_that_could_be_misread_is_refused(written, unit):
    with pytest.raises(InputError):
        quantity(written, unit, "it")


def test_a_study_is_found_by_its_jobs_name_or_a_unique_prefix(store):
    def study(workload, objective="edp"):
        about = {"fingerprint": workload, "hardware": {}, "energy_source": "measured", "objective": objective}
        return store.open(Identity(workload=workload, **about)).name

    first, longer, other = study("my net"), study("my net 2"), study("bert")
    assert [store.find(name).name for name in ("my net", "my-net-2", "b", other)] == [first, longer, other, other]
    study("bert", "energy")
    for name, words in (("bert", "fits 2 studies"), ("my", "fits 2"), ("", "no study"), ("x", "no study")):
        with pytest.raises(InputError, match=words):
            store.find(name)


def test_a_study_is_still_listed_for_its_maker_once_a_colleague_has_confirmed_it(store):
    result = tune_in(World(), store)
    colleague = result.origin.model_copy(update={"user": "colleague"})
    store.set_recommendation(result.model_copy(update={"origin": colleague}))
    listed = [result.study in cli("studies", "--user", user).stdout for user in (result.origin.user, "colleague", "?")]
    assert listed == [True, True, False]


def test_nothing_absurd_is_said(store):
    assert (roughly(-1), roughly(4000)) == ("a few seconds", "about 67 min")
    free = tune_in(
        World(lambda setting: (1.001 if setting else 1, setting.get("gpu_clock_mhz", 1410) / 5), jitter=0), store
    )
    assert free.gain_vanishes_at_w > 5000 and "vanishes" not in str(free)
    wide = Ratio(ratio=1.1, low=0.4, high=3)
    noisy = Candidate(setting={"gpu_cap_w": 200}, change=Change(edp=wide, time=wide, energy=wide))
    text = Recommendation.untuned("job", "edp").model_copy(update={"rejected": noisy}).brief
    assert "lost in the noise" in text and "%" not in text


def test_one_of_a_thing_is_singular():
    assert [counted(number, "study", "studies") for number in (0, 1, 2)] == ["0 studies", "1 study", "2 studies"]
    assert counted(2, "new trial") == "2 new trials"
