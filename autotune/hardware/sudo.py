"""Gives up root under `sudo autotune ...`, so that only the guard keeps it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def caller() -> int | None:
    """Return the id of the user behind sudo, or None once we have no root."""
    uid = os.environ.get("SUDO_UID", "")
    return int(uid) if uid.isdigit() and int(uid) and os.geteuid() == 0 else None


def _join_groups(uid: int) -> int:
    """Take a user's groups in place of root's, and return their main one."""
    import pwd  # Windows has none

    gid = int(os.environ.get("SUDO_GID", uid))
    try:
        os.initgroups(pwd.getpwuid(uid).pw_name, gid)
    except KeyError:
        os.setgroups([])
    return gid


def drop_root() -> None:
    """Become the user behind sudo for good, with their groups and home folder."""
    if (uid := caller()) is None:
        return
    import pwd

    with suppress(KeyError):
        user = pwd.getpwuid(uid)
        os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    gid = _join_groups(uid)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


@contextmanager
def as_caller() -> Iterator[None]:
    """Have only the rights of the user behind sudo, to read one of their files before the guard has started."""
    if (uid := caller()) is None:
        yield
        return
    groups, gid = os.getgroups(), os.getegid()
    os.setegid(_join_groups(uid))
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)
