"""Locates the files that autotune keeps and ships, and writes files safely."""

import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent
_START = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), run_name='__main__')"


def home() -> Path:
    """Return the folder of the default store, the logs, the recommendations and the journal."""
    if chosen := os.environ.get("AUTOTUNE_HOME"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("autotune")


def bundled(folder: str, suffix: str) -> dict[str, Path]:
    """Return the shipped files of one kind, by name. A wheel has them inside the package, a checkout beside it."""
    root = PACKAGE / "bundled" / folder
    root = root if root.is_dir() else PACKAGE.parent / folder
    return {path.stem: path for path in sorted(root.glob(f"*{suffix}"))}


def module_command(module: str, *args: str) -> list[str]:
    """Return the command that runs one of our modules, without the working directory on its path."""
    return [sys.executable, "-P", "-c", _START, str(PACKAGE.parent), module, *args]


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    """Write a file so that readers see the old content or the new, also after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8", newline="") as file:
            if private:
                draft.chmod(0o600)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
