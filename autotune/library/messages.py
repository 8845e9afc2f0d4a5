"""What the sidecar tells the training, one JSON line at a time. The training loads nothing heavy to read it."""

import json
from typing import Any, Literal, NamedTuple, get_args

Kind = Literal["note", "trouble", "result", "pinning"]


class Reply(NamedTuple):
    """Progress, a failure, a recommendation as JSON, or the warning that the job's affinity will be changed."""

    kind: Kind
    detail: Any = None

    def line(self) -> str:
        """Encode the reply."""
        return json.dumps(self) + "\n"

    @classmethod
    def parse(cls, line: bytes) -> "Reply | None":
        """Decode a line. None if it is other output of the sidecar, such as a traceback."""
        try:
            reply = cls(*json.loads(line))
        except (ValueError, TypeError):
            return None
        return reply if reply.kind in get_args(Kind) else None
