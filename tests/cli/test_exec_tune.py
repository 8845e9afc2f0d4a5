"""`exec --tune` in front of a real run: it is tuned, and nothing else about it changes."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import termios
from pathlib import Path

import psutil
import pytest

from autotune import paths
from autotune.store.runs import runs_in
from tests.conftest import JOB, cli, cli_json, descendant, gone, wait_until

UNTOUCHED = (500_000, 0, 0)
TUNE = ("-m", "autotune", "exec", "--tune")
COUNTS_SIGNALS = """
import os, signal, sys
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
    signal.signal(number, lambda n, _: os.write(1, b"%d\\n" % n))
print("up", flush=True)
sys.exit(int(input()))
"""
FULL_SCREEN = """
import os, signal, termios, tty
modes = termios.tcgetattr(1)
tty.setraw(1); os.write(1, b"press a key"); os.read(0, 1)  # as curses does, it sets the modes of its output
signal.raise_signal(signal.SIGTSTP)
termios.tcsetattr(1, termios.TCSANOW, modes)
"""
PAGER = """
import os, select, termios, tty
keys = os.open(os.ttyname(2), os.O_RDONLY)
modes = termios.tcgetattr(keys)
tty.setcbreak(keys); os.write(1, b"as less:"); first = os.read(keys, 1)
os.write(1, b"as more:"); select.select([0], [], []); second = os.read(2, 1)
termios.tcsetattr(keys, termios.TCSANOW, modes)
while not termios.tcgetattr(0)[3] & termios.ICANON: pass
print("got", first + second, input("then? "))
"""


def own_lines(stderr):
    return [line for line in stderr.splitlines() if line.startswith("autotune: ")]


def test_an_unedited_job_is_tuned_and_the_next_run_holds_the_result_at_once(card, store):
    command = ["--", sys.executable, "-u", JOB, "plain", "--steps-from-file"]
    Path("steps").write_text("800")
    done = cli("exec", "--tune", "--trials", 3, *command)
    assert done.stdout == "".join(f"step {n}\n" for n in range(800)) + "finished \n"
    assert own_lines(done.stderr) == done.stderr.splitlines() and "J less" in own_lines(done.stderr)[-1]
    (study,) = store.studies()
    (run,) = runs_in(study.attributes)
    assert (run.steps, run.setting, card.state) == (800, study.recommendation.setting, UNTOUCHED)
    assert run.energy_j < 800 * 0.02 * 500 and run.saving.energy_j > 0
    assert run.step_s == pytest.approx(run.time_s / 800, rel=0.1)
    (saved,) = cli_json("studies savings")["users"]
    assert (saved["runs"], saved["kwh_saved"]) == (1, pytest.approx(run.saving.energy_j / 3.6e6))

    settled = study.recommendation.model_copy(update={"conclusive": True})
    store.set_recommendation(settled)
    settled.save_as_latest()
    Path("steps").write_text("200")
    again = cli_json("exec", "--tune", *command)
    assert (again["setting"], again["recommendation"]["trials"], again["status"]) == (run.setting, 0, 0)


def test_input_order_and_status_pass_through_without_permission(host, card):
    host.deny()
    script = 'cat; echo 2 >&2; echo 3; printf 4 >&2; printf "$AUTOTUNE_TUNING"; exit 3'
    command = [sys.executable, *TUNE, "--", "sh", "-c", script]
    done = subprocess.run(command, input=b"1\xff\n", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    warning, *output, summary = done.stdout.splitlines()
    assert (done.returncode, output) == (3, [b"1\xff", b"2", b"3", b"4"])
    assert b"not tuned" in warning and b" J (measured)" in summary


@pytest.mark.parametrize("mode", ["tune", "hold"])
def test_each_signal_arrives_once_however_it_is_sent(spawn, mode):
    options = TUNE if mode == "tune" else ("-m", "autotune", "exec", "--best-effort")
    ours = spawn(*options, "--", sys.executable, "-c", COUNTS_SIGNALS, stdin=subprocess.PIPE, start_new_session=True)
    assert ours.stdout.readline() == "up\n"

    def to_each_process(pid, number):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            process.send_signal(number)

    sent = [(os.killpg, signal.SIGTERM), (os.kill, signal.SIGINT), (to_each_process, signal.SIGUSR1)]
    for send, number in [*sent, (os.kill, signal.SIGTERM)]:
        send(ours.pid, number)
        assert ours.stdout.readline() == f"{number:d}\n"
        assert not select.select([ours.stdout], [], [], 0.4)[0]
    assert (ours.communicate("5\n")[0], ours.returncode) == ("", 5)


def test_it_dies_as_the_job_did_and_a_closed_reader_reaches_the_job(spawn):
    ours = spawn(*TUNE, "--", "yes")
    assert ours.stdout.readline() == "y\n"
    ours.stdout.close()
    assert ours.wait() == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("kill $PPID; exec yes", -signal.SIGTERM),
        ("trap 'exit 3' TERM; kill $PPID; while :; do sleep 0.05; done", 3),
        ("(sleep 0.5; kill -INT $PPID) & exit 4", 4),
    ],
)
def test_a_signal_ends_it_though_nobody_reads_its_output(spawn, ending, status):
    impatient = "from autotune import cli; from autotune.library import real_run; real_run._FAREWELL_S = .2; cli.main()"
    ours = spawn("-c", impatient, "exec", "--tune", "--", "sh", "-c", f"head -c 100000 /dev/zero; {ending}")
    assert ours.wait(30) == status


def test_a_job_that_the_user_interrupts_is_not_said_to_have_failed(card, spawn):
    ours = spawn(*TUNE, "--", sys.executable, JOB, "marked")
    wait_until(lambda: card.state != UNTOUCHED)
    ours.terminate()
    assert "failed" not in ours.communicate()[1] and ours.returncode == -signal.SIGTERM


def test_a_closed_standard_error_keeps_our_lines_out_of_the_output():
    done = subprocess.run(f"{sys.executable} {' '.join(TUNE)} -- echo result 2>&-", shell=True, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"result\n")


def test_a_process_that_the_job_leaves_may_go_on_writing(spawn):
    ours = spawn(*TUNE, "--", "sh", "-c", "(until [ -e go ]; do sleep 0.05; done; echo uploaded) &")
    assert ours.wait() == 0
    Path("go").touch()
    assert ours.stdout.read() == "uploaded\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_tuner_costs_the_job_nothing(card, spawn, number):
    script = f"{sys.executable} -u {JOB} plain & read line; kill $!; head -c 30000000 /dev/zero; exit 3"
    ours = spawn(*TUNE, "--", "sh", "-c", script, stdin=subprocess.PIPE)
    wait_until(lambda: card.state != UNTOUCHED)
    tuner = descendant(ours.pid, "sidecar")
    tuner.send_signal(number)
    output, errors = ours.communicate("go on\n")
    assert (ours.returncode, output.count("\0"), card.state) == (3, 30_000_000, UNTOUCHED)
    assert "The tuner" in errors and gone(tuner.pid)


def test_a_store_that_cannot_be_used_is_a_warning(card):
    Path("broken.db").write_text("no database " * 100)
    done = cli("exec", "--tune", "--storage", "broken.db", "--", sys.executable, JOB, "marked", "--steps", 250)
    assert "cannot be used" in done.stderr and (done.stdout, card.state) == ("finished \n", UNTOUCHED)


def test_a_trial_that_crashed_the_job_is_remembered(card, store):
    job = ["--", sys.executable, JOB, "marked", "--crash-below", 0.99]
    assert "The job failed under gpu_" in cli("exec", "--tune", *job, status=-signal.SIGABRT).stderr
    assert len(store.studies()[0].failures) == 1 and card.state == UNTOUCHED


def test_on_a_terminal_the_job_has_one_and_the_shell_controls_it():
    job = "import os; print('size', *os.get_terminal_size(2), os.isatty(1)); print('got', input('name? '))"
    pid, terminal = pty.fork()
    if not pid:
        os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], os.environ | {"PS1": "ready> "})
    termios.tcsetwinsize(terminal, (30, 90))
    seen = b""

    def expect(typed, text):
        nonlocal seen
        os.write(terminal, typed)
        while text not in seen:
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 4096)
        seen = seen.partition(text)[2]

    try:
        Path("job.py").write_text(job)
        expect(f"{sys.executable} {' '.join(TUNE)} -- {sys.executable} job.py\n".encode(), b"size 90 30 True\r\nname? ")
        expect(b"\x1a", b"Stopped")
        expect(b"fg; echo status=$?\n", b"job.py\r\n")
        expect(b"Ada\n", b"got Ada\r\n")
        expect(b"", b"status=0")
        Path("job.py").write_text(FULL_SCREEN)
        modes = termios.tcgetattr(terminal)
        expect(f"{sys.executable} {' '.join(TUNE)} -- {sys.executable} job.py\n".encode(), b"press a key")
        expect(b"k", b"Stopped")
        expect(b"fg\n", b"The run took")
        Path("job.py").write_text(PAGER)
        expect(f"{sys.executable} {' '.join(TUNE)} -- {sys.executable} job.py\n".encode(), b"as less:")
        expect(b"a", b"as more:")
        expect(b"b", b"then? ")
        expect(b"line\n", b"got b'ab' line")
        expect(b"", b"The run took")
        assert termios.tcgetattr(terminal) == modes
    finally:
        os.close(terminal)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_json_keeps_standard_output_for_itself_and_a_home_is_not_needed(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("AUTOTUNE_HOME", str(Path("file/home").absolute()))
    done = cli("exec", "--tune", "--json", "--", "sh", "-c", "echo hello", os.fsdecode(b"not UTF-8: \xe9"))
    assert "The tuner" not in done.stderr
    assert json.loads(done.stdout)["status"] == 0 and "hello\n" in done.stderr
    assert not paths.home().exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trials", 3], "option of --tune"),
        (["--tune", "best.json"], "finds the setting itself"),
        (["--tune", "--objective", "edq"], "Did you mean edp"),
    ],
)
def test_wrong_options_start_nothing(arguments, message):
    assert message in cli("exec", *arguments, "--", "touch", "ran", status=2).stderr
    assert not Path("ran").exists()


def test_a_command_starts_or_fails_as_in_a_shell_and_lost_output_is_told():
    cli("exec", "--tune", "--", "no-such-command", status=127)
    Path("job").write_text("echo result")
    cli("exec", "--tune", "--", "./job", status=126)
    Path("job").chmod(0o755)
    done = subprocess.run(f"{sys.executable} {' '.join(TUNE)} -- ./job <&- >/dev/full", shell=True, capture_output=True)
    assert b"output is lost (No space" in done.stderr and b" J (estimated)" in done.stderr


@pytest.mark.parametrize(
    ("mode", "content", "status"), [("--tune", b"#!/no/such/shell\n", 127), ("--best-effort", b"\x7fELF\0", 126)]
)
def test_a_broken_program_fails_as_in_a_shell(mode, content, status):
    Path("job").write_bytes(content)
    Path("job").chmod(0o755)
    assert "cannot be started" in cli("exec", mode, "--", "./job", status=status).stderr


@pytest.mark.parametrize("mode", ["--tune", "--best-effort"])
def test_the_status_survives_a_deleted_folder_and_closed_pipes(mode, monkeypatch):
    def delete_folder():
        os.rmdir(os.getcwd())

    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    Path("deleted").mkdir()
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "autotune", "exec", mode, "--json", "--", sys.executable, "-c", "exit(3)"]
    with open(writing, "wb") as closed:
        assert subprocess.call(command, stdout=closed, stderr=closed, cwd="deleted", preexec_fn=delete_folder) == 3


@pytest.mark.parametrize(("mode", "locale"), [("--tune", {"LANG": "C"}), ("--best-effort", {"LC_CTYPE": "POSIX"})])
def test_the_job_inherits_the_c_locale_and_an_ignored_sigchld(mode, locale):
    def ignore_children():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    env = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))} | locale
    job = ["grep", "-ahoE", "SigIgn:.*|LC_CTYPE=[[:print:]]*", "/proc/self/status", "/proc/self/environ"]
    alone = subprocess.check_output(job, env=env, preexec_fn=ignore_children, text=True)
    assert cli("exec", mode, "--", *job, env=env, preexec_fn=ignore_children).stdout == alone
