"""The messages between the tuner and the job's supervisor: one JSON object a line, validated when it arrives.

The supervisor must start quickly, so these use the standard library and not pydantic.
"""

import json
from typing import NamedTuple


class StartRequest(NamedTuple):
    """Asks the supervisor to start the job."""

    argv: list[str]
    env: dict[str, str]
    folder: str = "."


class StopRequest(NamedTuple):
    """Asks the supervisor to stop the job. Its clients of containers and clusters get `grace_s` to end."""

    grace_s: float


class EndReport(NamedTuple):
    """Answers a start, once nothing of the job is left. A negative status is the signal that killed it."""

    status: int
    began_s: float
    ended_s: float


def encode(message: StartRequest | StopRequest | EndReport) -> bytes:
    """Return a message as one line."""
    return json.dumps(message._asdict()).encode() + b"\n"


def parse_request(line: bytes) -> StartRequest | StopRequest:
    """Validate a line from the tuner. Raise `ValueError` if it is no request."""
    match json.loads(line):
        case {"argv": list(argv), "env": dict(env), "folder": str(folder)}:
            if argv and all(isinstance(text, str) for text in (*argv, *env.values())):
                return StartRequest(argv, env, folder)
        case {"grace_s": int(grace_s) | float(grace_s)}:
            return StopRequest(grace_s)
    raise ValueError("The line is no request to start or stop a job.")


def parse_report(line: bytes) -> EndReport:
    """Validate a line from the supervisor. Raise `ValueError` if it is no report."""
    match json.loads(line):
        case {"status": int(status), "began_s": float(began_s), "ended_s": float(ended_s)}:
            return EndReport(status, began_s, ended_s)
    raise ValueError("The line is no report of a job's end.")
