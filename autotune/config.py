"""Reads the TOML files that users write, and the `[tool.autotune]` table of their project."""

import io
import os
import tomllib
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.units import one_of, quantity

_LARGEST_PROJECT_FILE = 1 << 20


def read_toml(path: Path, largest: int) -> dict[str, Any]:
    """Read a TOML file of at most `largest` bytes, or raise an error that says what is wrong with it."""
    try:
        with path.open("rb") as file:
            content = file.read(largest + 1)
        if len(content) > largest:
            raise InputError(f"{path} is larger than {largest >> 10} KiB. Is it the file that you meant?")
        return tomllib.loads(io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read())
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        has_odd_space = "\N{NO-BREAK SPACE}".encode() in content
        remedy = "Replace its no-break spaces" if has_odd_space else 'Put values with units in quotes, as in "250W"'
        raise InputError(f"{path} is not valid TOML: {error}. {remedy}.") from None


def project_options() -> tuple[Path, dict[str, str]]:
    """Return the folder of the nearest pyproject.toml, and its `[tool.autotune]` options as text."""
    try:
        here = Path.cwd()
    except OSError:  # a deleted folder is in no project
        return Path(), {}
    for folder in (here, *here.parents):
        if os.path.isfile(file := folder / "pyproject.toml"):  # Path.is_file raises in a folder closed to us
            tools = read_toml(file, _LARGEST_PROJECT_FILE).get("tool")
            return folder, _options_in(tools.get("autotune", {}) if isinstance(tools, dict) else {}, file)
    return here, {}


def static_power_w() -> float | None:
    """Return the project's `static-power`, the watts that no sensor sees. None means unset; 0 is a value."""
    try:
        folder, options = project_options()
    except InputError:  # the file is only a default here, so its other faults must not stop a job that names its store
        return None
    if "static-power" not in options:
        return None
    return quantity(options["static-power"], "W", f"static-power in {folder / 'pyproject.toml'}")


def _options_in(table: object, file: Path) -> dict[str, str]:
    if not isinstance(table, dict):
        raise InputError(f'[tool.autotune] in {file} must be a table of options, such as storage = "studies.db".')
    options: dict[str, str] = {}
    for key, value in table.items():
        name = one_of(key, ["storage", "static-power"], f"option in {file}")
        if name in options:
            raise InputError(f"[tool.autotune] in {file} sets {name} twice, in two spellings. Remove one.")
        if name == "storage" and not isinstance(value, str):
            raise InputError(f'[tool.autotune] in {file} takes text in quotes, as in storage = "studies.db".')
        options[name] = str(value)
    return options


def gpus_may_differ() -> bool:
    """Tell whether a job's GPUs may get different settings. They may, unless AUTOTUNE_PER_GPU turns that off."""
    return os.environ.get("AUTOTUNE_PER_GPU", "").strip().lower() not in ("0", "false", "no", "off")
