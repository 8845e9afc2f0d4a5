"""Reads a list of GPUs as CUDA_VISIBLE_DEVICES and its ROCm relatives hold it."""

import re
from collections.abc import Sequence


def positions(mask: str, uuids: Sequence[str]) -> list[int]:
    """Return the positions that a mask names by index, or by the start of a UUID.

    The first entry that names no single GPU ends the list. Repeats stay, since each runtime has its own rule for them.
    """
    chosen = []
    for entry in map(str.strip, mask.upper().split(",")):
        if re.fullmatch("[0-9]{1,4}", entry):
            matches = [int(entry)] if int(entry) < len(uuids) else []
        else:
            matches = [n for n, uuid in enumerate(uuids) if entry.startswith("GPU-") and uuid.upper().startswith(entry)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen
