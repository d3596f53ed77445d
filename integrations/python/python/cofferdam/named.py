"""Named sandboxes, which outlive this process. `Sandbox.connect` reaches one.

Each lives in a supervisor process of the `cofferdam` command that this package installs. These functions
block until they are done.
"""

import importlib.metadata
import json
import os
from collections.abc import Sequence

from . import _native
from ._calls import wait_for
from ._errors import SandboxError, UnavailableError
from ._values import StrPath

__all__ = ["allow", "create", "deny", "publish", "remove", "revoke", "start", "stop"]


def create(name: str, *, workspace: StrPath = ".", policy: StrPath | None = None, options: Sequence[StrPath] = ()) -> None:
    """Creates and starts a sandbox. `options` are further flags of `cofferdam create`."""
    if isinstance(options, str):
        raise TypeError("options must be a list of arguments")
    flags = [f"--workspace={os.fspath(workspace)}", *options]
    if policy is not None:
        flags.append(f"--policy={os.fspath(policy)}")
    _finish(_native.create_named(name, flags, _program()))


def stop(name: str) -> None:
    """Ends its processes, and keeps its work."""
    _finish(_native.stop_named(name))


def start(name: str) -> None:
    _finish(_native.start_named(name, _program()))


def remove(name: str) -> None:
    """Removes it with its home. Work that was not applied stays saved."""
    _finish(_native.remove_named(name))


def allow(name: str, rule: str) -> None:
    """Opens what a rule on the network or a preset names, with no restart."""
    _amend(name, {"Allow": rule})


def deny(name: str, rule: str) -> None:
    """Closes what a rule on the network names, and cuts the connections there."""
    _amend(name, {"Deny": rule})


def revoke(name: str, credential: str) -> None:
    """Ends all use of a credential."""
    _amend(name, {"Revoke": credential})


def publish(name: str, port: int, host_port: int | None = None) -> None:
    """Lets this machine reach a port of the sandbox on 127.0.0.1, by default under the same number."""
    _amend(name, {"Publish": {"inside": port, "on_host": port if host_port is None else host_port}})


def _amend(name: str, amendment: dict[str, object]) -> None:
    _finish(_native.amend_named(name, json.dumps(amendment)))


def _program() -> str:
    """The environment need not be on `PATH`, and another release's command could be."""
    for file in importlib.metadata.files("cofferdam-sandbox") or ():
        if file.name == "cofferdam":
            return os.path.abspath(str(file.locate()))
    raise UnavailableError("this installation lacks the cofferdam command; install a wheel that scripts/wheel has built")


def _finish(call: _native.Call) -> None:
    try:
        wait_for(call)
    except (ValueError, OSError) as error:
        raise SandboxError(str(error)) from error
