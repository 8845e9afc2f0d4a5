"""The command that sets a machine until it is restored: `autotune apply`."""

import os
from typing import Annotated

from typer import Option

from autotune.cli import options as o
from autotune.cli.console import result, say
from autotune.cli.results import Which, recommendation_of
from autotune.errors import InputError


def apply(
    which: Which = None,
    setting: Annotated[
        str | None, Option(metavar="KNOB=VALUE,...", help="Instead of a recommendation; only lowers.")
    ] = None,
    shared_cpu: o.SharedCpu = False,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Set a recommended setting until `autotune restore`."""
    from autotune.distributed.launcher import place_of
    from autotune.hardware.guard.record import restore_command
    from autotune.hardware.knobs import describe
    from autotune.tuner.hold import lock_for, typed_recommendation

    undo_command = restore_command(os.geteuid())  # under sudo, we are root only until the machine is open
    guard = None
    try:
        with o.machine_of() as machine:
            guard = machine.guard
            machine.shared_cpu |= shared_cpu
            recommendation = (
                recommendation_of(which, storage) if setting is None else typed_recommendation(setting, machine)
            )
            if "cpu_cores" in recommendation.setting:
                raise InputError("cpu_cores belongs to one job, not to the machine. Use `autotune exec -- COMMAND`.")
            recommendation = lock_for(machine, recommendation, place_of())
            machine.apply(recommendation.whole_setting)
            for warning in guard.hold() if guard else []:
                say(warning)
    except (KeyboardInterrupt, SystemExit):
        if guard and guard.may_be_held:
            say(f"Interrupted too late: the setting may stay in force. Undo it with `{undo_command}`.")
        raise
    text = f"Set {describe(recommendation.whole_setting)}. Undo it with `{undo_command}`."
    document = {"schema": 1, "setting": recommendation.setting, "devices": recommendation.devices}
    result(text if recommendation.whole_setting else "There is nothing to change.", document, as_json)
