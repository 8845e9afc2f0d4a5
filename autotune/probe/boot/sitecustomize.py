"""Starts the probe before the user's script. The tuner puts this folder on the job's PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _absolute(path: str) -> str:
    """Return a path in full, or as it is if the working folder has been deleted."""
    try:
        return os.path.abspath(path)
    except OSError:
        return path


def _start_probe() -> None:
    """Load the tuner's own copy of the package, which the job's environment need not have."""
    package = os.path.dirname(os.path.dirname(_HERE))
    spec = importlib.util.spec_from_file_location("autotune", os.path.join(package, "__init__.py"))
    if spec and spec.loader:
        sys.modules["autotune"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        importlib.import_module("autotune.probe.hooks").install()


def _has_own_autotune() -> bool:
    """Tell whether the script has a module of our name beside it, which must stay the one that it imports."""
    script = sys.argv[0] if sys.argv and os.path.isfile(sys.argv[0]) else "-m"
    name = os.path.join(os.path.dirname(_absolute(script)), "autotune")
    is_package = os.path.isfile(os.path.join(name, "__init__.py"))
    return os.path.isfile(f"{name}.py") or (is_package and not os.path.isdir(os.path.join(name, "probe", "boot")))


def _run_the_one_we_hide() -> None:
    """Run the environment's own sitecustomize, which this file shadows."""
    sys.path[:] = [entry for entry in sys.path if _absolute(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info >= (3, 9) and not _has_own_autotune():
    _start_probe()
_run_the_one_we_hide()
