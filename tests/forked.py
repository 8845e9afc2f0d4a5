"""Runs the command line in a process that is forked from one with its libraries loaded, which saves seconds a call."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("optuna.storages._rdb.models", "alembic.command", "alembic.migration", "sqlalchemy.dialects.sqlite"),
        *("scipy.special", "scipy.optimize", "pydantic.main", "typer", "psutil"),
    ]
)


def _main(arguments, env, folder, paths):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate(paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["autotune", *arguments]
    runpy.run_module("autotune", run_name="__main__")


def run_forked(arguments, timeout):
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        process = _CONTEXT.Process(target=_main, args=(arguments, dict(os.environ), os.getcwd(), (out.name, err.name)))
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, out.read(), err.read())
