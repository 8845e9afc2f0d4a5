"""The node's power from its BMC, through `ipmitool dcmi power reading`."""

import os
import re
import subprocess

from autotune.errors import MachineError
from autotune.hardware.node_meter import BackgroundMeter, LastingMeterError, NodeMeter

_HOST, _USER, _PASSWORD = "AUTOTUNE_IPMI", "AUTOTUNE_IPMI_USER", "AUTOTUNE_IPMI_PASSWORD"
LOGIN_VARIABLES = (_USER, _PASSWORD)
_ADDRESS = re.compile(r"[a-z][\w.-]*|\d+(\.\d+){3}|[\da-f]*:[\da-f]*:[\da-f:]*", re.ASCII | re.IGNORECASE)
_SWITCHES = ("yes", "no", "on", "off", "true", "false")  # meant as a switch, so never looked up as a host
_TIMEOUT_S = 10.0


def configured() -> NodeMeter | None:
    """Build the meter that AUTOTUNE_IPMI names: "local" for this node's IPMI device, or the BMC's address."""
    if not (host := os.environ.get(_HOST, "").strip()):
        return None
    user, password = (os.environ.get(name, "") for name in LOGIN_VARIABLES)
    return BackgroundMeter("IPMI DCMI", 1.0, lambda: _watts_in(_ask(host, user, password)), period_s=0.5)


def _connection_options(host: str, user: str, password: str) -> list[str]:
    if host.lower() == "local":
        return ["-I", "open"]
    if not _ADDRESS.fullmatch(host) or host.lower() in _SWITCHES:
        raise LastingMeterError(f"{_HOST} is not an address. Set it to `local`, or to the BMC's host name alone.")
    if not user or not password:
        raise LastingMeterError(f"IPMI over the network needs a login. Set {_USER} and {_PASSWORD}.")
    return ["-I", "lanplus", "-H", host, "-L", "USER", "-U", user, "-E"]  # -E: the password is in the environment


def _ask(host: str, user: str, password: str) -> str:
    """Runs ipmitool, and returns what it printed."""
    try:
        done = subprocess.run(
            ["ipmitool", *_connection_options(host, user, password), "dcmi", "power", "reading"],
            env={**os.environ, "IPMITOOL_PASSWORD": password, "IPMI_PASSWORD": password},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
            start_new_session=True,  # so that it cannot prompt on the user's terminal
        )
    except OSError as error:
        raise LastingMeterError(f"ipmitool cannot be run ({error.strerror}). Install it, or unset {_HOST}.") from None
    except subprocess.TimeoutExpired:
        raise MachineError(f"ipmitool gave no answer in {_TIMEOUT_S:g} s. Check {_HOST}, and the BMC.") from None
    if not done.returncode:
        return done.stdout
    said = done.stderr
    for secret in sorted(filter(None, (user, password)), key=len, reverse=True):
        said = said.replace(secret, "***")
    cause = f"ipmitool failed ({' '.join(said.split())[:200] or f'exit status {done.returncode}'})."
    if "Could not open device" in done.stderr:
        raise LastingMeterError(f"{cause} Load the ipmi_devintf module, and ask for access to /dev/ipmi0.")
    if "Unable to establish" in done.stderr:
        raise LastingMeterError(f"{cause} Check {_HOST}, {_USER} and {_PASSWORD}.")
    raise MachineError(f"{cause} Check that the BMC supports DCMI power readings, or unset {_HOST}.")


def _watts_in(output: str) -> float:
    """Takes the instantaneous reading: the average beside it can span weeks."""
    reading = re.search(r"Instantaneous power reading:\s*(\d+)\s*Watts", output)
    if not reading or re.search(r"Power reading state is:\s*deactivated", output):
        raise MachineError(f"The BMC gives no DCMI power reading. Turn on its power monitoring, or unset {_HOST}.")
    return float(reading[1])
