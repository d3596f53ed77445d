"""The keyword arguments that describe a sandbox."""

import asyncio
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from . import _native
from ._callbacks import Approver, Callback, Sink, approver_callback, sink_callback
from ._values import StrPath
from ._work import Snapshot

PolicySource = _native.Policy | StrPath


class Options(TypedDict, total=False):
    """Every option can be left out. Times are in seconds, and sizes are bytes or text such as "2GiB"."""

    workspace: StrPath | Snapshot | None
    mode: Literal["cow", "ro", "rw"]
    git: str | None
    revision: str | None
    at: StrPath | None
    hide: Sequence[str]
    copy_limit: int | str | None
    step_budget: int | str | None
    readable: Sequence[StrPath]
    env: Mapping[str, str]
    git_settings: bool
    save_work: bool | StrPath

    policy: PolicySource | None
    ceiling: PolicySource | None
    allow: Sequence[str]
    root: bool
    approver: Approver | None
    approval_timeout: float | None
    audit: StrPath | Sink | None
    agent: str | None
    task: str | None
    waive: Sequence[str]

    backend: Literal["process", "landlock", "docker", "kubernetes", "vm"]
    image: StrPath | None
    set_up: str | None
    namespace: str | None
    guest_image: str | None

    cpus: float | None
    memory: int | str | None
    disk: int | str | None
    processes: int | None
    lifetime: float | None
    command_timeout: float | None
    idle_timeout: float | None


DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(Options.__annotations__),
    "mode": "cow",
    "hide": (),
    "readable": (),
    "env": {},
    "allow": (),
    "root": False,
    "waive": (),
    "git_settings": True,
    "save_work": False,
    "snapshot": None,
    "audit_file": None,
}


def load_policy(source: PolicySource) -> _native.Policy:
    """A bare word is always a preset, so that a file which an agent wrote cannot take a preset's place."""
    if isinstance(source, _native.Policy):
        return source
    if isinstance(source, str) and "/" not in source and "." not in source:
        return _native.Policy.preset(source)
    return _native.Policy.from_file(source)


def check_names(options: Options) -> None:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"a sandbox has no option {name!r}; it has {', '.join(Options.__annotations__)}")


def begin_creation(
    options: Options,
    loop: asyncio.AbstractEventLoop | None,
    begin: Callable[[dict[str, Any]], _native.Call] = _native.Sandbox.create,
) -> _native.Call:
    """`begin` is the native call that takes the options."""
    check_names(options)
    given = {**DEFAULTS, **options}
    given["env"] = dict(given["env"])
    given["store"] = None if isinstance(given["save_work"], bool) else given["save_work"]
    given["save_work"] = given["save_work"] is not False
    if isinstance(given["workspace"], Snapshot):
        given["snapshot"] = given["workspace"]._native
        given["workspace"] = None
    if given["revision"] is not None and given["git"] is None:
        raise ValueError("revision needs git")
    if given["image"] is not None:
        given["image"] = os.fspath(given["image"])
    if "lifetime" in options and options["lifetime"] is None:
        given["lifetime"] = math.inf
    for name in ("memory", "disk", "copy_limit", "step_budget"):
        if isinstance(given[name], int):
            given[name] = f"{given[name]}B"
    for name in ("policy", "ceiling"):
        if given[name] is not None:
            given[name] = load_policy(given[name])

    callbacks = attach_callbacks(given)
    try:
        call = begin(given)
    except TypeError as error:
        # The native module names the option, and the cause says what is wrong with it.
        name = str(error).rpartition(".")[2]
        raise TypeError(f"the option {name} is wrong: {error.__cause__}") from None
    for callback in callbacks:
        callback.start(loop)
    return call


def attach_callbacks(given: dict[str, Any]) -> list[Callback]:
    """Replaces each function among the options with its queue."""
    callbacks = {}
    if given["approver"] is not None:
        if not callable(given["approver"]):
            raise TypeError("the option approver must be a function")
        callbacks["approver"] = approver_callback(given["approver"])
    if callable(given["audit"]):
        callbacks["audit"] = sink_callback(given["audit"])
    else:
        given["audit_file"] = given["audit"]
        given["audit"] = None
    given.update({name: callback.inbox for name, callback in callbacks.items()})
    return list(callbacks.values())
