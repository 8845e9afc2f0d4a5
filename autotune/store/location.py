"""Finds the store's address, without loading any database library."""

import os
from pathlib import Path

from autotune import paths
from autotune.config import project_options
from autotune.errors import InputError


def default_url() -> str:
    """Return the address of the SQLite store in autotune's home folder."""
    return f"sqlite:///{paths.home() / 'studies.db'}"


def _absolute(file: Path) -> Path:
    try:
        return file.absolute()
    except OSError:
        raise InputError(
            f"The store {file} is relative to the working folder, which no longer exists. Give its full path."
        ) from None


def resolve(given: str | None) -> str:
    """Return the store's full URL.

    It comes from `given`, else AUTOTUNE_STORAGE, else pyproject.toml, else the default. A bare path is a file store.
    """
    url, folder = given or os.environ.get("AUTOTUNE_STORAGE"), Path()
    if not url:
        folder, options = project_options()
        url = options.get("storage") or default_url()
    scheme, found, rest = url.strip().partition("://")
    if not found:
        scheme, rest = "journal" if url.endswith((".log", ".journal")) else "sqlite", f"/{url}"
    scheme = scheme.lower()
    if scheme in ("sqlite", "journal"):
        return f"{scheme}:///{_absolute(folder / Path(rest[1:]).expanduser())}"
    return f"{'postgresql+psycopg' if scheme in ('postgres', 'postgresql') else scheme}://{rest}"


def file_of(url: str) -> Path | None:
    """Return the file that holds a store, or None for a database server."""
    return Path(url.partition(":///")[2]) if url.startswith(("sqlite:///", "journal:///")) else None


def is_new(url: str) -> bool:
    """Return whether the store is a file that does not exist yet."""
    file = file_of(url)
    return file is not None and not file.exists()
