"""The command for an inference server under a latency limit: `autotune serving`."""

import signal
import threading
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from autotune.cli import options as o
from autotune.cli import stand_in
from autotune.cli.console import result, say, terminal
from autotune.errors import InputError

if TYPE_CHECKING:
    from autotune.serving.options import Options
    from autotune.store.serving import ServingResult


def serving(
    context: Context,
    metrics: Annotated[str, Option(metavar="URL", help="The server's Prometheus metrics.")],
    max_latency: Annotated[
        list[str], Option(metavar="LIMIT", help="As in p95=300ms, ttft:p99=1s, itl:p95=50ms or mean=200ms. Repeatable.")
    ],
    words: Annotated[list[str] | None, Argument(metavar="[-- COMMAND]", show_default=False)] = None,
    latency_metric: Annotated[
        str | None, Option(metavar="NAME", help="The histogram, if the server is not vLLM, SGLang, TGI or Triton.")
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Of a server with several: the one to judge, or all.")
    ] = None,
    gpus: Annotated[str | None, Option(metavar="LIST", help="The server's GPUs: numbers, UUIDs or all.")] = None,
    listen: Annotated[
        str | None, Option(metavar="[HOST:]PORT", help="Offer our own metrics here. The host is loopback by default.")
    ] = None,
    space: o.SpaceName = None,
    shared_cpu: o.SharedCpu = False,
    name: o.Name = None,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Hold the setting with the fewest joules at which a server keeps its latency limit."""
    from autotune.serving.options import Options

    command = stand_in.command_after_dashes()
    if stray := (words or [])[: len(words or []) - len(command)]:
        raise InputError(f"{stray[0]} is no option. Give each limit its --max-latency, and put a command after `--`.")
    options = Options(
        metrics=metrics,
        max_latency=max_latency,
        latency_metric=latency_metric,
        model=model,
        gpus=gpus,
        listen=listen,
        space=space,
        shared_cpu=shared_cpu,
        name=name,
        storage=storage,
        argv=command,
    )
    options.check()
    if not command:
        return _follow(options, as_json)
    stand_in.prepare(context)
    with stand_in.failing_as_a_shell():
        status = _start(options, as_json)
    raise Exit(status)


def _follow(options: "Options", as_json: bool) -> None:
    """Follow a server that is already running, until we are asked to end. A second request ends us at once."""
    from autotune.hardware.guard.pipe import hurry
    from autotune.job.signals import ENDINGS
    from autotune.library.serving import follow

    is_over, results = threading.Event(), list["ServingResult"]()
    handlers = {number: signal.getsignal(number) for number in ENDINGS}

    def end(number: int, _: object) -> None:
        is_over.set()
        hurry()
        signal.signal(number, handlers[signal.Signals(number)])

    try:
        with o.machine_of() as machine:
            for number in (number for number, handler in handlers.items() if handler != signal.SIG_IGN):
                signal.signal(number, end)
            follow(machine, options, say, is_over.is_set, results.append, show=terminal.show)
    finally:
        if results or is_over.is_set():
            text = results[0] if results else "No requests were seen, so nothing was tuned."
            result(
                text, {"schema": 1, "serving": results[0].summary() if results else None}, as_json, has_headline=True
            )


def _start(options: "Options", as_json: bool) -> int:
    """Start the server, and follow it. We end as it did."""
    from autotune.job.foreground import as_a_shell_reports, die_like
    from autotune.library.real_run import run_beside

    stand_in.require_program(options.argv[0])
    module, stdout = "autotune.library.serving", 2 if as_json else 1
    done = run_beside(
        module, options.argv, options.model_dump() | {"is_quiet": terminal.is_quiet}, stand_in.own_line, stdout=stdout
    )
    if as_json:
        stand_in.print_document({"schema": 1, "serving": done.summary, "status": as_a_shell_reports(done.status)})
    die_like(done.status)
    return as_a_shell_reports(done.status)
