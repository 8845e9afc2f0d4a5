"""Opens a store's back end, and explains its failures: SQLite, a journal file, or a database server."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
import psutil
from optuna.exceptions import OptunaError
from sqlalchemy.exc import (
    ArgumentError,
    DBAPIError,
    InterfaceError,
    OperationalError,
    PendingRollbackError,
    SQLAlchemyError,
)

from autotune.errors import InputError, MachineError
from autotune.secrets import redact
from autotune.store.backend import Backend, Say
from autotune.store.database import Database
from autotune.store.journal import Journal
from autotune.store.location import file_of

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "cifs", "smb", "ceph", "fuse.sshfs", "fuse.glusterfs")
_LASTING_REFUSALS = ("authentication failed", "does not exist", "no password", "pg_hba")


class StorageUnavailableError(MachineError):
    """The store does not answer, and may come back."""


def is_sqlite_on_network(url: str) -> bool:
    """Return whether the store is an SQLite file on a network file system, where its locks are unreliable."""
    if not (url.startswith("sqlite") and (file := file_of(url))):
        return False
    mounts = [mount for mount in psutil.disk_partitions(all=True) if file.resolve().is_relative_to(mount.mountpoint)]
    innermost = max(mounts, key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(_NETWORK_FILE_SYSTEMS)


def connect(url: str, say: Say) -> Backend:
    """Open the back end at `url`, creating its file and tables if needed. It tells `say` of damaged records."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if file := file_of(url):
        file.parent.mkdir(parents=True, exist_ok=True)
    try:
        return Journal(file, say) if file and url.startswith("journal") else Database(url, say)
    except ImportError:
        raise MachineError(
            "The database's driver is missing. For PostgreSQL: `pip install 'psycopg[binary]'`."
        ) from None
    except ArgumentError:
        raise InputError("The storage is no path, and no URL such as postgresql://user@host/database.") from None


def silence_of(url: str) -> StorageUnavailableError:
    """Return the error for a store that has not answered in time."""
    remedy = "Look for a stopped process that holds its lock." if file_of(url) else "Check its server."
    return StorageUnavailableError(f"The store {redact(url)} does not answer. {remedy}")


def _lost_connection(error: BaseException | None) -> BaseException | None:
    """Find a lost connection among the causes of an error, which may be only that of the clean-up after it."""
    while error and not isinstance(error, OperationalError | InterfaceError | PendingRollbackError):
        error = error.__cause__ or error.__context__
    return error


def _remedy(error: BaseException) -> str:
    code = getattr(error, "sqlite_errorname", "")
    if isinstance(error, PermissionError) or code.startswith("SQLITE_READONLY"):
        return "Ask its owner to let you write the file and its folder"
    return "Save what is left with sqlite3's .recover" if code == "SQLITE_CORRUPT" else "Check it"


@contextmanager
def explained(url: str) -> Iterator[None]:
    """Turn whatever a back end raises into an error for the user, without its password."""
    try:
        yield
    except (SQLAlchemyError, OptunaError, OSError, RuntimeError, ValueError) as raised:
        lost = _lost_connection(raised)
        error = lost or raised.__cause__ or raised
        error = error.orig or error if isinstance(error, DBAPIError) else error
        cause = redact(str(error).strip().partition("\n")[0])
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            raise silence_of(url) from None
        may_return = lost and not file_of(url) and not any(words in cause for words in _LASTING_REFUSALS)
        kind = StorageUnavailableError if may_return else MachineError
        raise kind(
            f"The store {redact(url)} cannot be used ({cause}). {_remedy(error)}, or name another with --storage."
        ) from None
