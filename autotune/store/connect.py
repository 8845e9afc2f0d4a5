"""Opens an Optuna storage."""

from pathlib import Path

import optuna
from filelock import FileLock
from optuna.storages import BaseStorage, RDBStorage

from autotune import paths


def default_url() -> str:
    return f"sqlite:///{paths.home() / 'studies.db'}"


def connect(url: str) -> BaseStorage:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if not url.startswith("sqlite:///"):
        return RDBStorage(url)
    file = Path(url.removeprefix("sqlite:///"))
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):  # processes that start together would each create the tables
        return RDBStorage(url, engine_kwargs={"connect_args": {"timeout": 30}})
