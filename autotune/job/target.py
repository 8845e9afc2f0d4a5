"""Describes what the user asked to run: a script, a bundled workload or any command."""

import hashlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from autotune import paths
from autotune.errors import InputError
from autotune.secrets import redact_arguments

_LARGEST_SCRIPT = 4 << 20


def python() -> str:
    """Return the Python for the user's scripts: the active environment's, even if autotune is installed elsewhere."""
    active = Path(os.environ.get("VIRTUAL_ENV") or sys.prefix)
    if active != Path(sys.prefix) and (active / "bin/python").exists():
        return str(active / "bin/python")
    return sys.executable


def progress_pattern(written: str | None) -> re.Pattern[str] | None:
    """Compile the value of `--progress`."""
    try:
        return re.compile(written) if written else None
    except re.error as error:
        raise InputError(f"--progress {written!r} is no regular expression ({error}). Try 'step (\\d+)'.") from None


@dataclass(frozen=True)
class Target:
    """A command to tune, with the pattern of the output lines that count as steps."""

    argv: tuple[str, ...]
    progress: re.Pattern[str] | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """Added to the tuner's environment."""
    is_real_run: bool = False
    """Whether the user wants its results: it then gets our input and our signals, and is never stopped."""
    scratch: Path | None = None
    """A copy of the working folder to run it in."""

    @classmethod
    def parse(cls, words: Sequence[str], progress: str | None = None) -> "Target":
        """Build a target from the words on the command line, checking that it can be run."""
        if not words:
            raise InputError("Nothing to run. Name a script, as in `train.py`, or a command after `--`.")
        pattern = progress_pattern(progress)
        first, *arguments = words
        workloads = paths.bundled("workloads", ".py")
        if first in workloads and not Path(first).is_file():
            first = str(workloads[first])
        if first.endswith(".py") and (Path(first).exists() or not shutil.which(first)):
            if not (Path(first).is_file() and os.access(first, os.R_OK)):
                raise InputError(f"The script {first} does not exist or cannot be read. Check its path.")
            return cls((python(), first, *arguments), pattern)
        if not shutil.which(first):
            raise InputError(
                f"{first!r} is no Python script, no executable command and no bundled workload. "
                f"Check its path, or choose from: {', '.join(workloads)}."
            )
        return cls((first, *arguments), pattern)

    @property
    def script(self) -> Path | None:
        """The first Python or shell script that the command names."""
        files = (Path(word) for word in self.argv if word.endswith((".py", ".sh")))
        return next((file for file in files if os.path.isfile(file)), None)

    @property
    def is_python(self) -> bool:
        """Whether the command is a Python interpreter, which can be told not to buffer its output."""
        return self.shown[0] == "python"

    @property
    def argv_to_run(self) -> list[str]:
        """The command, in which paths into the working folder lead into the scratch copy, if there is one."""
        if not self.scratch:
            return list(self.argv)
        into_folder = re.compile(rf"(^|=){re.escape(os.getcwd())}(?=/|$)")
        return [into_folder.sub(lambda found: f"{found[1]}{self.scratch}", word) for word in self.argv]

    @property
    def label(self) -> str:
        """A short name for the job: its module, script or program."""
        module = self.argv[2] if self.argv[1:2] == ("-m",) and len(self.argv) > 2 else None
        return module or (self.script or Path(self.argv[0])).stem

    @property
    def shown(self) -> list[str]:
        """The command without its secrets, and without the folders that differ between two checkouts."""
        words, script = redact_arguments(self.argv), self.script
        words = [Path(word).name if i == 0 or Path(word) == script else word for i, word in enumerate(words)]
        words[0] = re.sub(r"^python[\d.]*$", "python", words[0])
        folders = [(os.path.expanduser("~"), "~")]
        with suppress(OSError):  # the working folder may have been deleted
            folders.insert(0, (os.getcwd(), "."))
        for folder, short in folders:
            words = [re.sub(rf"(^|=){re.escape(folder)}/", rf"\1{short}/", word) for word in words]
        return words

    @property
    def typed(self) -> str:
        """The command as the user would type it again, without its secrets."""
        on_path = shutil.which("python")
        is_same = on_path and Path(on_path).parent == Path(self.argv[0]).parent and self.is_python
        return shlex.join(redact_arguments(["python", *self.argv[1:]] if is_same else self.argv))

    def fingerprint(self) -> str:
        """Return a digest of the script's content, the arguments and the environment, which identifies the job."""
        content = b""
        if self.script:
            with self.script.open("rb") as file:
                content = file.read(_LARGEST_SCRIPT).replace(b"\r\n", b"\n")
        return hashlib.sha256(repr((content, self.shown, sorted(self.env.items()))).encode()).hexdigest()
