"""Whose job it is: under sudo, that of the user who called it."""

import ctypes
import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any


def as_caller(env: Mapping[str, str] | None = None) -> dict[str, Any]:
    """`Popen`'s arguments for `env`, which under sudo also drop back to the user who called it."""
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() != 0 or not (uid.isdigit() and gid.isdigit()) or int(uid) == 0:
        return {"env": env}
    environment = dict(os.environ if env is None else env)
    groups = [int(gid)]
    with suppress(KeyError):  # a user who is not in the database
        user = pwd.getpwuid(int(uid))
        environment |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
        groups = os.getgrouplist(user.pw_name, int(gid))
    return {"env": environment, "user": int(uid), "group": int(gid), "extra_groups": groups}


def become_caller() -> None:
    """Under sudo, give up root for good: for a command whose files and jobs are all the user's."""
    caller = as_caller()
    if "user" in caller:
        os.setgroups(caller["extra_groups"])
        os.setgid(caller["group"])
        os.setuid(caller["user"])
        os.environ.update(caller["env"])


def caller_uid() -> int:
    """The user whose job this is."""
    return int(as_caller().get("user", os.getuid()))


@contextmanager
def with_callers_files() -> Iterator[None]:
    """Under sudo, this thread opens and makes files as the user who called it."""
    caller, libc = as_caller(), ctypes.CDLL(None)
    if "user" not in caller:
        yield
        return
    group, user = libc.setfsgid(caller["group"]), libc.setfsuid(caller["user"])
    try:
        yield
    finally:
        libc.setfsuid(user)
        libc.setfsgid(group)
