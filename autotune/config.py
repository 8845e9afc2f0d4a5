"""Reads the TOML files that users write, and the `[tool.autotune]` table of their project."""

import io
import os
import tomllib
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.units import OBJECTIVES, one_of, quantity, require_prices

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


def amount(written: object, name: str, unit: str) -> float | None:
    """Parse an option in `unit`, or else take the project's default for it. None means unset; 0 is a value."""
    if written is not None:
        return quantity(written, unit, name)
    try:
        folder, options = project_options()
    except InputError:  # the file is only a default here, so its other faults must not stop a job that names its store
        return None
    key = name.lstrip("-").replace("_", "-")
    return quantity(options[key], unit, f"{key} in {folder / 'pyproject.toml'}") if key in options else None


def goal_fields(
    objective: object,
    max_slowdown: object,
    static_power: object = None,
    price: object = None,
    gpu_hour_price: object = None,
    *,
    as_flags: bool = False,
) -> dict[str, Any]:
    """Parse what makes a `Goal` into plain values, which can be sent to a sidecar. Errors name flags or arguments."""

    def called(name: str) -> str:
        return f"--{name.replace('_', '-')}" if as_flags else name

    static_w = amount(static_power, called("static_power"), "W")
    fields: dict[str, Any] = {
        "objective": objective if callable(objective) else one_of(objective, OBJECTIVES, "objective"),
        "max_slowdown": None if max_slowdown is None else quantity(max_slowdown, "%", called("max_slowdown")),
        "static_w": static_w or 0.0,
        "static_source": None if static_w is None else "given",
    }
    prices = amount(price, called("price"), ""), amount(gpu_hour_price, called("gpu_hour_price"), "")
    require_prices(fields["objective"], *prices)
    return fields | {"price": prices[0], "gpu_hour_price": prices[1]}


def _options_in(table: object, file: Path) -> dict[str, str]:
    if not isinstance(table, dict):
        raise InputError(f'[tool.autotune] in {file} must be a table of options, such as storage = "studies.db".')
    options: dict[str, str] = {}
    for key, value in table.items():
        name = one_of(key, ["storage", "static-power", "price", "gpu-hour-price"], f"option in {file}")
        if name in options:
            raise InputError(f"[tool.autotune] in {file} sets {name} twice, in two spellings. Remove one.")
        if name == "storage" and not isinstance(value, str):
            raise InputError(f'[tool.autotune] in {file} takes text in quotes, as in storage = "studies.db".')
        options[name] = str(value)
    return options


def gpus_may_differ() -> bool:
    """Tell whether a job's GPUs may get different settings. They may, unless AUTOTUNE_PER_GPU turns that off."""
    return os.environ.get("AUTOTUNE_PER_GPU", "").strip().lower() not in ("0", "false", "no", "off")
