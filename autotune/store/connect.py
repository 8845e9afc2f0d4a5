"""Opens and locks an Optuna storage: SQLite, a journal file, or a database server."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
import psutil
import sqlalchemy
from filelock import FileLock
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from autotune.errors import InputError, MachineError
from autotune.store.location import file_of

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "cifs", "smb", "ceph", "fuse.sshfs", "fuse.glusterfs")
_CONNECT_TIMEOUT_S = 5


def is_sqlite_on_network(url: str) -> bool:
    """Return whether the store is an SQLite file on a network file system, where its locks are unreliable."""
    if not (url.startswith("sqlite") and (file := file_of(url))):
        return False
    mounts = [mount for mount in psutil.disk_partitions(all=True) if file.resolve().is_relative_to(mount.mountpoint)]
    innermost = max(mounts, key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(_NETWORK_FILE_SYSTEMS)


@contextmanager
def exclusive(url: str, purpose: str) -> Iterator[None]:
    """Hold a lock on the storage, so that one process at a time runs the block. A dead holder releases it."""
    if file := file_of(url):
        with FileLock(f"{file}.turn", timeout=120, mode=0o666):
            yield
    elif url.startswith("postgresql"):
        engine = sqlalchemy.create_engine(
            url, poolclass=sqlalchemy.NullPool, connect_args={"connect_timeout": _CONNECT_TIMEOUT_S}
        )
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_lock(zlib.crc32(purpose.encode()))))
            yield
    else:
        yield


def connect(url: str) -> BaseStorage:
    """Open the storage at `url`, creating its file and tables if needed."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    if file := file_of(url):
        file.parent.mkdir(parents=True, exist_ok=True)
    timeouts = {"timeout": 30} if file else {"connect_timeout": _CONNECT_TIMEOUT_S}
    try:
        with exclusive(url, "autotune: tables"):  # processes that start together would each create them
            if url.startswith("journal"):
                return JournalStorage(JournalFileBackend(str(file), JournalFileOpenLock(str(file))))
            return RDBStorage(url, engine_kwargs={"connect_args": timeouts, "pool_pre_ping": True})
    except json.JSONDecodeError as error:
        lines = file.read_text(errors="replace").splitlines() if file else []
        torn = next((n for n, line in enumerate(lines, 1) if line.strip() == error.doc.strip()), "?")
        raise MachineError(f"Line {torn} of {file} is torn, as can happen on NFS. Mend or delete that line.") from None
    except ImportError:
        raise MachineError(
            "The database's driver is missing. For PostgreSQL: `pip install 'psycopg[binary]'`."
        ) from None
    except sqlalchemy.exc.ArgumentError:
        raise InputError("The storage is no path, and no URL such as postgresql://user@host/database.") from None
