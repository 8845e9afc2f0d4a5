"""Lays out `--help`, and gives every command `-v` and `-q`."""

from functools import cache
from typing import Any

from typer import Option, Typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_command

from autotune.cli.console import terminal

EXAMPLES = {
    "Tune a job": {
        "run": "run train.py --max-slowdown 5% -- --epochs 90",
        "exec": "exec --tune -- python train.py",
        "serving": "serving --metrics localhost:8000 --max-latency ttft:p95=500ms",
        "measure": "measure train.py",
        "demo": "demo",
    },
    "Use a result": {
        "recommend": "recommend --objective energy --max-slowdown 5%",
        "apply": "apply best.json",
        "restore": "restore",
        "budget": "budget 900W -o plan.json",
    },
    "Understand a result": {
        "report": "report --run-length 3d --price 0.25 --gpu-hour-price 2",
        "explain": "explain",
        "compare": "compare before after",
        "robustness": "robustness --variant fp32=train.py --variant bf16=train_bf16.py",
        "failures": "failures --clear",
    },
    "Share with a team": {
        "studies": "studies list --hardware A100",
        "import": "import sweep.csv --hardware here",
        "export": "export --all -o sweep.csv",
    },
    "Set up a machine": {
        "doctor": "doctor --self-test",
        "install-guard": "install-guard --user ada",
        "slurm": "slurm job",
        "calibrate": "calibrate solver.py -o profile.toml",
    },
    "Experiment": {
        "sweep": "sweep train.py --space cap -o sweep.csv",
        "replay": "replay sweep.csv --trials 5",
        "techniques": "techniques gemm_jax",
        "counters": "counters sweep.csv --validate",
    },
}
"""By task, each command with an example."""
_OF_STUDIES = {
    "list": "studies list --hardware A100",
    "show": "studies show resnet",
    "delete": "studies delete resnet",
    "copy": "studies copy --to team.journal",
    "savings": "studies savings",
    "fleet": "studies fleet --max-slowdown 5%",
}


def _write_example(name: str, formatter: Any) -> None:
    examples = _OF_STUDIES | {name: line for task in EXAMPLES.values() for name, line in task.items()}
    formatter.write(f"\nExample:\n  autotune {examples[name]}\n")


@cache
def _common_options() -> list[Any]:
    """Build `-v` and `-q`, which go to the terminal and not to a command's function."""

    def set_verbose(is_given: bool) -> None:
        terminal.is_verbose = is_given

    def set_quiet(is_given: bool) -> None:
        terminal.is_quiet = is_given

    def template(
        verbose: bool = Option(
            False, "-v", "--verbose", callback=set_verbose, help="Show each window, and the whole result."
        ),
        quiet: bool = Option(False, "-q", "--quiet", callback=set_quiet, help="Show only warnings and the result."),
    ) -> None: ...

    app = Typer(add_completion=False, rich_markup_mode=None)
    app.command()(template)
    options = get_command(app).params
    for option in options:
        option.expose_value = False
    return options


class Command(TyperCommand):
    """A command with `-v`, `-q` and an example."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params = [*self.params, *_common_options()]

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """End the help with the example."""
        _write_example(self.name or "", formatter)


class Group(TyperGroup):
    """Commands, listed by task and with whole summaries."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """List the commands."""
        tasks = {"Commands": _OF_STUDIES} if ctx.parent else EXAMPLES
        width = max(map(len, self.commands))
        for task, names in tasks.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), self.commands[name].help or "") for name in names])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """End the help with an example."""
        _write_example("studies" if ctx.parent else "run", formatter)
        formatter.write(f"\n`{ctx.command_path} COMMAND -h` gives a command's options, with an example.\n")
