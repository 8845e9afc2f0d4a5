"""Runs the guard as root for a user without root. It trusts nothing of the caller's but the user id from sudo."""

import ctypes
import json
import os
import sys
from pathlib import Path

from autotune import paths
from autotune.errors import MachineError
from autotune.hardware.guard import install, server
from autotune.hardware.guard.policy import Policy
from autotune.hardware.guard.record import Record, state_folder


def main() -> None:
    """Check the install and the policy, and then serve requests."""
    folder, uid = paths.PACKAGE.parent, os.environ.get("SUDO_UID", "")
    os.environ.clear()
    os.chdir("/")
    try:
        if sys.argv[1:] or not uid.isdigit():
            raise MachineError("The elevated guard is started by autotune, through sudo and without arguments.")
        install.sudoers_line(folder)
        policy = Policy.read(folder / "policy.toml", int(uid))
    except MachineError as error:
        sys.stdout.write(json.dumps({"error": "MachineError", "args": error.args}) + "\n")
        sys.stdout.flush()
        sys.stdin.readline()  # the caller reads the answer only after it has sent its first request
        return
    fakes = dict(policy.fakes)
    if library := fakes.pop("library", None):
        ctypes.CDLL(library)
    state = fakes.pop("state", None)
    os.environ.update(fakes)
    server.serve(server.Server(Record(Path(state or state_folder()), uid=0), policy))
