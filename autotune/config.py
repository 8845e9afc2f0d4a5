"""TOML files that users write, and the `[tool.autotune]` table of their project."""

import tomllib
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.units import one_of

_LARGEST_PROJECT_FILE = 1 << 20


def read_toml(path: Path, largest: int) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(largest + 1)
        if len(content) > largest:
            raise InputError(f"{path} is larger than {largest >> 10} KiB. Is it the file that you meant?")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). Check its path.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f'{path} is not valid TOML: {error}. Put values with units in quotes, as in "250W".') from None


def project_options() -> tuple[Path, dict[str, str]]:
    """From the nearest pyproject.toml, with its folder."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (file := folder / "pyproject.toml").is_file():
            tools = read_toml(file, _LARGEST_PROJECT_FILE).get("tool")
            table = tools.get("autotune", {}) if isinstance(tools, dict) else {}
            if not isinstance(table, dict) or not all(isinstance(value, str) for value in table.values()):
                raise InputError(f'[tool.autotune] in {file} takes text in quotes, as in storage = "studies.db".')
            return folder, {one_of(key, ["storage"], f"option in {file}"): value for key, value in table.items()}
    return Path.cwd(), {}
