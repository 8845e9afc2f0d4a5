"""Finds the store's address, without loading any database library."""

import os
from pathlib import Path

from autotune import paths
from autotune.config import project_options


def default_url() -> str:
    return f"sqlite:///{paths.home() / 'studies.db'}"


def resolve(given: str | None) -> str:
    """The option, else AUTOTUNE_STORAGE, else pyproject.toml, else the default. A bare path is a file store."""
    url, folder = given or os.environ.get("AUTOTUNE_STORAGE"), Path.cwd()
    if not url:
        folder, options = project_options()
        url = options.get("storage") or default_url()
    scheme, found, rest = url.strip().partition("://")
    if not found:
        scheme, rest = "journal" if url.endswith((".log", ".journal")) else "sqlite", f"/{url}"
    if (scheme := scheme.lower()) in ("sqlite", "journal"):
        return f"{scheme}:///{folder / Path(rest[1:]).expanduser()}"
    return f"{'postgresql+psycopg' if scheme in ('postgres', 'postgresql') else scheme}://{rest}"


def file_of(url: str) -> Path | None:
    return Path(url.partition(":///")[2]) if url.startswith(("sqlite:///", "journal:///")) else None


def is_new(url: str) -> bool:
    """Whether the store is a file that does not exist yet, and so knows nothing."""
    return bool((file := file_of(url)) and not file.exists())
