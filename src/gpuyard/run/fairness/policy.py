"""The admin's limits on jobs that gpuyard starts: GPUs for each user, run time and idle time."""

import grp
import os
import pwd
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from gpuyard.host.ending import GRACE_S
from gpuyard.host.files import read_text
from gpuyard.host.host import Host
from gpuyard.model.errors import BadInput
from gpuyard.model.units import parse_time_limit

PATH = "/etc/gpuyard/policy.yaml"
_KEYS = ("gpus", "time", "idle")
_NO_LIMIT = "unlimited"
_INFINITY = float("inf")

_Limits = dict[str, float]


class Limits(Struct, frozen=True, kw_only=True):
    """What binds one user. None is no limit."""

    gpus: float | None = None
    time_s: float | None = None
    idle_s: float | None = None
    ends_idle: bool = False
    parks_idle: bool = False
    grace_s: float = GRACE_S


class Policy(Struct, frozen=True, kw_only=True):
    """A policy file. Each set of limits has some of `gpus`, `time` and `idle`."""

    limits: _Limits
    groups: dict[str, _Limits]
    users: dict[str, _Limits]
    on_idle: str
    grace_s: float

    def of(self, user: str, groups: Collection[str]) -> Limits:
        """Each limit is the user's own, else the most that any of their groups gives."""

        def limit(key: str) -> float | None:
            by_group = [self.groups[g][key] for g in groups if key in self.groups.get(g, {})]
            usual = max(by_group, default=self.limits.get(key, _INFINITY))
            value = self.users.get(user, {}).get(key, usual)
            return None if value == _INFINITY else value

        return Limits(
            gpus=limit("gpus"),
            time_s=limit("time"),
            idle_s=limit("idle"),
            ends_idle=self.on_idle == "end",
            parks_idle=self.on_idle == "park",
            grace_s=self.grace_s,
        )


class _Entry(Struct, forbid_unknown_fields=True):
    gpus: str | None = None
    time: str | None = None
    idle: str | None = None


class _File(Struct, rename="kebab", forbid_unknown_fields=True):
    version: str
    limits: Any = None
    on_idle: str = "warn"
    grace: str = "10s"
    groups: dict[str, Any] | None = None
    users: dict[str, Any] | None = None


def read_policy(host: Host) -> Policy | None:
    """The node's policy. GPUYARD_POLICY names one only where the admin has set none."""
    admins = host.path(PATH)
    path = str(admins) if _may_exist(admins) else os.environ.get("GPUYARD_POLICY")
    return None if path is None else parse_policy(read_text(path), path)


def limits_of(host: Host, uid: int) -> Limits:
    """What binds this user on this node."""
    try:
        policy = read_policy(host)
    except BadInput as error:
        raise BadInput(f"{error}\nNo job starts until the admin has mended the policy.") from None
    if policy is None:
        return Limits()
    gids = []
    with suppress(KeyError):  # a user who is not in the database has no groups
        user = pwd.getpwuid(uid)
        gids = os.getgrouplist(user.pw_name, user.pw_gid)
    name = next((name for name in policy.users if _id_of("users", name) == uid), "")
    return policy.of(name, [group for group in policy.groups if _id_of("groups", group) in gids])


def parse_policy(text: str, source: str) -> Policy:
    """A file's policy, or an error with the line."""
    from gpuyard.formats.document import Document

    document = Document(text, source)
    document.require_version("v1")
    file = document.convert(_File)

    def limits(*path: str) -> _Limits:
        entry, found = document.convert(_Entry, *path), {}
        for key in _KEYS:
            try:
                if key in _at(document.data, path):
                    found[key] = _limit(key, getattr(entry, key) or "")
            except BadInput as error:
                raise document.error(f"{key}: {error}", *path, key) from None
        return found

    if file.on_idle.lower() not in ("warn", "park", "end"):
        raise document.error("on-idle is warn, park or end.", "on-idle")
    try:
        grace_s = parse_time_limit(file.grace)
    except BadInput as error:
        raise document.error(f"grace: {error}", "grace") from None
    # The limits of a misspelt name would bind nobody, and the usual ones would end her job.
    for kind, names in (("groups", file.groups), ("users", file.users)):
        ids: dict[int, str] = {}
        for name in names or ():
            if (number := _id_of(kind, name)) is None:
                problem = f"this node has no {kind[:-1]} {name!r}. Mend the name, or remove it."
                raise document.error(problem, kind, name)
            if kind == "users" and ids.setdefault(number, name) != name:
                raise document.error(
                    f"{name} is the same user as {ids[number]}. Keep one.", kind, name
                )
    policy = Policy(
        limits=limits("limits") if "limits" in document.data else {},
        groups={name: limits("groups", name) for name in file.groups or ()},
        users={name: limits("users", name) for name in file.users or ()},
        on_idle=file.on_idle.lower(),
        grace_s=grace_s,
    )
    every = (policy.limits, *policy.groups.values(), *policy.users.values())
    if policy.on_idle == "park" and not any("idle" in one for one in every):
        raise document.error("park needs a time. Add such as `limits: {idle: 30m}`.", "on-idle")
    return policy


def _may_exist(path: Path) -> bool:
    """A folder that we may not read can hold a policy, so reading that must fail."""
    try:
        path.lstat()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return True


def _at(data: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        data = data[key]
    return data


def _limit(key: str, text: str) -> float:
    if text.strip().lower() == _NO_LIMIT:
        return _INFINITY
    if key != "gpus":
        seconds = parse_time_limit(text)
        if not seconds:
            raise BadInput(f"0 would end every job at once. For no limit, write {_NO_LIMIT}.")
        return seconds
    with suppress(ValueError):
        if 0 <= float(text) < _INFINITY:
            return float(text)
    raise BadInput(f"{text!r} is not a number of GPUs. Write such as 2, 0.5 or {_NO_LIMIT}.")


def _id_of(kind: str, name: str) -> int | None:
    """Of one of the `users` or `groups`. A number stands for itself."""
    try:
        return pwd.getpwnam(name).pw_uid if kind == "users" else grp.getgrnam(name).gr_gid
    except (KeyError, ValueError):
        return int(name) if name.isdecimal() and len(name) <= 10 else None
