"""Gives up root under `sudo autotune ...`, so that only the guard keeps it."""

import os


def caller() -> int | None:
    """Return the id of the user behind sudo, or None once we have no root."""
    uid = os.environ.get("SUDO_UID", "")
    return int(uid) if uid.isdigit() and int(uid) and os.geteuid() == 0 else None


def drop_root() -> None:
    """Become the user behind sudo for good, with their groups and home folder."""
    if (uid := caller()) is None:
        return
    import pwd  # Windows has none

    gid = int(os.environ.get("SUDO_GID", uid))
    try:
        user = pwd.getpwuid(uid)
    except KeyError:
        os.setgroups([])
    else:
        os.initgroups(user.pw_name, gid)
        os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
