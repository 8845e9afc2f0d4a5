"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import gc
import io
import signal
import sys
from itertools import takewhile
from typing import Annotated, Any

import typer

import autotune
from autotune.cli import (
    analysis,
    apply,
    budget,
    demo,
    exec,
    machine,
    measure,
    recommend,
    robustness,
    run,
    serving,
    slurm,
    studies,
    sweeps,
)
from autotune.cli.console import complain, terminal
from autotune.cli.help import Command, Group
from autotune.cli.job_command import JobCommand
from autotune.cli.stand_in import print_document
from autotune.errors import AutotuneError
from autotune.hardware.sudo import drop_root


class _Top(Group):
    """Answers a wrong use of the options with a JSON document too, where one was asked for."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if describe := getattr(error, "format_message", None):  # click's errors, which typer does not export
                _print_error_document(describe(), getattr(error, "exit_code", 2))
            raise


app = typer.Typer(
    cls=_Top,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS = (
    *(run.run, measure.measure, demo.demo, machine.doctor, machine.restore, machine.install_guard),
    *(exec.exec_, serving.serving, apply.apply, recommend.recommend, slurm.slurm),
    *(robustness.robustness, robustness.techniques, robustness.failures),
    *(analysis.report, analysis.explain, analysis.compare, budget.budget, budget.calibrate),
    *(sweeps.sweep, sweeps.replay, sweeps.import_, sweeps.export, sweeps.counters),
)
TAKE_A_SCRIPT = (run.run, measure.measure, machine.doctor, robustness.robustness, sweeps.sweep)
for command in COMMANDS:
    kind = JobCommand if command in TAKE_A_SCRIPT else Command
    app.command(command.__name__.rstrip("_").replace("_", "-"), cls=kind)(command)
app.add_typer(studies.app, name="studies")
ROOTS_OWN = ("restore", "install-guard")
OPEN_THE_MACHINE = (
    *("run", "exec", "serving", "demo", "apply", "measure"),
    *("doctor", "robustness", "techniques", "sweep", "calibrate"),
)
"""Under sudo these have root until the guard runs and the meters are open. Any other command never has it."""


def _version(asked: bool) -> None:
    if asked:
        print(autotune.__version__)
        raise typer.Exit


@app.callback()
def _top(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Finds the power setting that gives a workload the lowest energy-delay product."""
    if context.invoked_subcommand not in (*ROOTS_OWN, *OPEN_THE_MACHINE):
        drop_root()


def _print_error_document(message: str, status: int) -> None:
    """With `--json`, make an error the one document, unless a result has come before it."""
    own_words = list(takewhile(lambda word: word != "--", sys.argv))
    if "--json" in own_words and not terminal.has_document:
        print_document({"schema": 1, "error": message, "status": status})


def _exit_on_signal(number: int, _: object) -> None:
    """Exit through the usual clean-up, which stops the job and waits for the guard."""
    sys.exit(128 + number)


def main() -> None:
    """Run the command line. An error that a user can act on becomes a message and an exit status."""
    gc.set_threshold(20_000)  # with the usual 700, collecting takes a tenth of the time that the imports do
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot show is no reason to fail
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        # Under nohup, SIGHUP stays ignored.
        if (number := getattr(signal, name, None)) and (name == "SIGINT" or signal.getsignal(number) != signal.SIG_IGN):
            signal.signal(number, _exit_on_signal)
    try:
        app(prog_name="autotune")
    except AutotuneError as error:
        complain(error)
        _print_error_document(str(error), error.exit_status)
        sys.exit(error.exit_status)
    finally:
        terminal.close_view()
