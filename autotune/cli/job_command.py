"""Points to `--` when options that follow a script's name may be meant for the script."""

import difflib
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.cli.console import say
from autotune.cli.help import Command
from autotune.errors import InputError
from autotune.hardware.sudo import as_caller
from autotune.secrets import redact_arguments

_COMMON_IN_SCRIPTS = ("--name", "--output", "-o")
_LARGEST_SCRIPT = 1 << 20


class JobCommand(Command):
    """A command that takes a script with its arguments."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Check the options after the script, then parse as usual."""
        options = (each for each in self.get_params(ctx) if each.param_type_name == "option")
        takes_value = {name: not getattr(each, "is_flag", False) for each in options for name in each.opts}
        _check(args[: args.index("--")] if "--" in args else args, takes_value, ctx.command_path)
        return super().parse_args(ctx, args)


def _check(words: Sequence[str], takes_value: Mapping[str, bool], command: str) -> None:
    job: list[str] = []
    taken: list[str] = []
    remaining = iter(enumerate(words))
    for place, word in remaining:
        name, equals, _ = word.partition("=") if word.startswith("--") else (word[:2], word[2:], "")
        if not word.startswith("-") or word == "-":
            job.append(word)
        elif name in takes_value:
            taken += [name] if job else []
            if takes_value[name] and not equals:
                next(remaining, None)
        elif job:
            raise InputError(_unknown(name, [*words[:place], "--", *words[place:]], takes_value, command))
    source = _source_of(job)
    shared = [name for name in taken if name in _COMMON_IN_SCRIPTS or f'"{name}"' in source or f"'{name}'" in source]
    if shared and source:
        say(f"autotune takes {' and '.join(shared)} as its own. An option for the script goes after `--`.")


def _unknown(name: str, mended: Sequence[str], known: Mapping[str, bool], command: str) -> str:
    near = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, 1, 0.8))
    example = f"{command} {shlex.join(redact_arguments(mended))}"
    return f"No such option: {name}.{near} An option for the script goes after `--`: {example}"


def _source_of(job: Sequence[str]) -> str:
    """Return the beginning of the first file that the job names, or nothing for a bundled workload."""
    with as_caller(), suppress(OSError):
        for path in filter(Path.is_file, map(Path, job)):
            with path.open(errors="replace") as file:
                return file.read(_LARGEST_SCRIPT)
    return ""
