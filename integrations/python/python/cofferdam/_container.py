"""A sandbox that acts as a container does, which is what the tasks of Inspect and Harbor expect."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import os
import posixpath
import shlex
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import (
    AsyncImageStore,
    AsyncSandbox,
    Options,
    Output,
    SandboxError,
    UnavailableError,
)
from ._adapters import failure_to_start

# At /workspace, it would cover what an image has there.
WORKSPACE = "/cofferdam"
# This is below what sudo takes.
LONGEST_COMMAND = 100 << 10
FILE_ERRORS: dict[str, type[OSError]] = {
    "No such file": FileNotFoundError,
    "Is a directory": IsADirectoryError,
    "Not a directory": NotADirectoryError,
    "Permission denied": PermissionError,
    "Read-only file system": PermissionError,
}
_building: dict[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = {}


class UsersNotApartError(UnavailableError):
    """The sandbox has a single id, so it cannot give a user only that user's own rights."""


async def build(dockerfile: Path, rules: Options, *, cache: bool = True) -> str:
    """Returns the name of the image. Tasks that start together wait for one build."""
    name = f"localhost/task:{hashlib.sha256(os.fsencode(dockerfile.resolve())).hexdigest()[:16]}"
    async with _building.setdefault((asyncio.get_running_loop(), name), asyncio.Lock()):
        image = await AsyncImageStore().build(dockerfile.parent, name, file=dockerfile, cache=cache, rules=rules)
    for note in image.notes:
        logging.getLogger("cofferdam").warning("%s: %s", dockerfile, note)
    return name


class Container:
    """Commands run as the image's user, who is root unless it names one, and in the image's working directory."""

    def __init__(self, sandbox: AsyncSandbox, user: str | None, directory: str, has_real_ids: bool) -> None:
        self.sandbox = sandbox
        self.user = user
        self.directory = directory
        self.has_real_ids = has_real_ids

    @classmethod
    async def start(cls, options: Options) -> Container:
        """With no image, it has this machine's programs and no root."""
        image = options.get("image")
        own: Options = {"at": WORKSPACE, "lifetime": None, "step_budget": 0, "git_settings": False, "root": image is not None}
        own.update(options)
        sandbox = await AsyncSandbox(**own)
        if image is None:
            return cls(sandbox, None, WORKSPACE, False)
        try:
            settings = (await AsyncImageStore().configuration(os.fspath(image))).get("config") or {}
            ids = await sandbox.read_text("/proc/self/uid_map")
        except BaseException:
            await sandbox.close()
            raise
        user = (settings.get("User") or "root").partition(":")[0]
        return cls(sandbox, user, settings.get("WorkingDir") or "/", len(ids.splitlines()) > 1 or ids.split()[2] != "1")

    async def run(
        self,
        argv: Sequence[str],
        *,
        user: str | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        input: str | bytes | None = None,
        timeout: float | None = None,
        capture_limit: int | None = None,
    ) -> Output:
        """A program that cannot be started has the status that a shell gives it."""
        user = user or self.user
        if user not in (None, "root", "0"):
            argv = await self._with_own_rights(str(user), argv, env or {})
            user = None
        directory = posixpath.join(self.directory, cwd or "")
        try:
            return await self.sandbox.run(
                argv, user=user, cwd=directory, env=env, input=input, timeout=timeout, capture_limit=capture_limit
            )
        except OSError as error:
            return failure_to_start(error)

    async def _with_own_rights(self, user: str, argv: Sequence[str], env: Mapping[str, str]) -> list[str]:
        """As the user of a whole command, this one could write any file. A task may count on the opposite."""
        if not self.has_real_ids:
            raise UsersNotApartError(
                f"{user} could read root's files here; use an image, and have subordinate ids and newuidmap"
            )
        if len(shlex.join(argv).encode()) > LONGEST_COMMAND:
            script = f"/tmp/command-{uuid.uuid4()}"
            text = f'rm "$0"; exec {shlex.join(argv)}'
            await self.script('umask 077; cat > "$1"', script, user=user, input=text)
            argv = ["/bin/sh", script]
        kept = [f"--preserve-env={','.join(env)}"] if env else []
        return ["/usr/local/bin/sudo", "-u", user, *kept, "--", *argv]

    async def script(
        self, script: str, *paths: str, user: str | None = None, input: str | bytes | None = None, most: int | None = None
    ) -> bytes:
        """Runs a script on files, and raises its complaint as the error that Python has for it."""
        absolute = [posixpath.join(self.directory, path) for path in paths]
        argv = ["/bin/sh", "-ec", f"export LC_ALL=C; {script}", "sh", *absolute]
        output = await self.run(argv, user=user, cwd="/", input=input, capture_limit=most)
        if output.ok:
            return output.stdout_bytes
        complaint = output.stderr.strip() or f"{paths[0]}: status {output.shell_status}"
        raise next((kind for words, kind in FILE_ERRORS.items() if words in complaint), SandboxError)(complaint)
