"""Named sandboxes, which outlive this process. `Sandbox.connect` reaches one.

Each lives in a supervisor process of the `cofferdam` command that this package installs. These functions
run that command, and block until it is done.
"""

import importlib.metadata
import os
import subprocess
from collections.abc import Sequence

from ._errors import SandboxError, UnavailableError
from ._values import StrPath

__all__ = ["create", "remove", "start", "stop"]


def create(name: str, *, workspace: StrPath = ".", policy: StrPath | None = None, options: Sequence[StrPath] = ()) -> None:
    """Creates and starts a sandbox. `options` are further flags of `cofferdam create`."""
    if isinstance(options, str):
        raise TypeError("options must be a list of arguments")
    flags = [f"--workspace={os.fspath(workspace)}", *options]
    if policy is not None:
        flags.append(f"--policy={os.fspath(policy)}")
    _run("create", *flags, "--", name)


def stop(name: str) -> None:
    """Ends its processes, and keeps its work."""
    _run("stop", "--", name)


def start(name: str) -> None:
    _run("start", "--", name)


def remove(name: str) -> None:
    """Removes it with all of its work."""
    _run("rm", "--", name)


def _program() -> str:
    """The environment need not be on `PATH`, and another release's command could be."""
    for file in importlib.metadata.files("cofferdam-sandbox") or ():
        if file.name == "cofferdam":
            return os.path.abspath(str(file.locate()))
    raise UnavailableError("this installation lacks the cofferdam command; install a wheel that scripts/wheel has built")


def _run(*arguments: StrPath) -> None:
    result = subprocess.run([_program(), *arguments], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode != 0:
        raise SandboxError(result.stderr.decode(errors="replace").strip().removeprefix("cofferdam: "))
