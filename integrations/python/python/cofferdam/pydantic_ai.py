"""A workspace backend for Pydantic AI. Install `cofferdam-sandbox[pydantic-ai]`.

    result = await agent.run("Fix the tests.", workspace=CofferdamBackend(workspace=".", policy="coding"))
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from . import AsyncSandbox, EndedError, FileInfo, Options, Output, Sandbox
from ._adapters import failure_to_start, remarks

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["CofferdamBackend"]

PROVIDER = "cofferdam"
NAMED_PREFIX = "named:"
LARGEST_OUTPUT = 32 << 20

# A run must not end its sandbox, so each one is kept here until `destroy`, or until it has ended.
_sandboxes: dict[str, AsyncSandbox] = {}


class CofferdamBackend:
    """Runs an agent's commands and file operations in a sandbox.

    It uses the sandbox that you give it, attaches to the one that `ref` names, or else creates one from
    `Options` on first use. The ref of a named sandbox works in any process, and others only in this one.
    """

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox | None = None,
        *,
        ref: WorkspaceRef | None = None,
        **options: Unpack[Options],
    ) -> None:
        if (sandbox is not None) + (ref is not None) + bool(options) > 1:
            raise TypeError("give only one of a sandbox, a ref and the options for a new sandbox")
        if ref is not None and ref.provider != PROVIDER:
            raise ValueError(f"the ref belongs to {ref.provider!r}")
        self._ref = ref
        self._sandbox: AsyncSandbox | None = None
        self._unopened = sandbox.as_async() if isinstance(sandbox, Sandbox) else sandbox or AsyncSandbox(**options)
        self._lock = asyncio.Lock()

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def sandbox(self) -> AsyncSandbox:
        """Returns the sandbox, to review and apply its changes."""
        async with self._lock:
            if self._sandbox is None:
                self._sandbox = await (self._attach(self._ref.id) if self._ref else self._create())
        return self._sandbox

    async def destroy(self) -> None:
        """Closes the sandbox. A named one runs on."""
        if self._ref is not None:
            sandbox = await self.sandbox()
            _sandboxes.pop(self._ref.id, None)
            await sandbox.close()

    async def _create(self) -> AsyncSandbox:
        sandbox = await self._unopened
        if sandbox.name is not None:
            self._ref = WorkspaceRef(provider=PROVIDER, id=NAMED_PREFIX + sandbox.name)
            return sandbox
        for id in [id for id, other in _sandboxes.items() if other.ending]:
            del _sandboxes[id]
        _sandboxes[sandbox.id] = sandbox
        self._ref = WorkspaceRef(provider=PROVIDER, id=sandbox.id)
        return sandbox

    async def _attach(self, id: str) -> AsyncSandbox:
        try:
            if id.startswith(NAMED_PREFIX):
                return await AsyncSandbox.connect(id.removeprefix(NAMED_PREFIX))
            return _sandboxes[id]
        except (FileNotFoundError, KeyError) as error:
            raise WorkspaceUnavailableError(f"the sandbox {id} is not running") from error

    @contextlib.asynccontextmanager
    async def _live(self) -> AsyncIterator[AsyncSandbox]:
        sandbox = await self.sandbox()
        if sandbox.ending:
            raise WorkspaceUnavailableError(f"the sandbox has ended: {sandbox.ending}")
        try:
            yield sandbox
        except EndedError as error:
            raise WorkspaceUnavailableError(str(error)) from error

    async def working_dir(self) -> str:
        async with self._live() as sandbox:
            return sandbox.workspace

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a string needs shell=True, and a list of arguments shell=False")
        async with self._live() as sandbox:
            try:
                output = await sandbox.run(command, cwd=cwd, env=env, timeout=timeout, capture_limit=LARGEST_OUTPUT)
            except (FileNotFoundError, PermissionError) as error:
                output = failure_to_start(error)
            if not output.ok:
                # This fails if the command died with its sandbox.
                await sandbox.usage()
                if sandbox.ending:
                    raise WorkspaceUnavailableError(f"the sandbox has ended: {sandbox.ending}")
        return _result_of(output)

    async def read_bytes(self, path: str) -> bytes:
        async with self._live() as sandbox:
            return await sandbox.read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._live() as sandbox:
            await sandbox.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._live() as sandbox:
            return _entry(path, await sandbox.stat(path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        entries = []
        async with self._live() as sandbox:
            for info in await sandbox.list(path):
                target = info
                if info.type == "symlink":
                    # A link that leads nowhere is still listed.
                    with contextlib.suppress(OSError):
                        target = await sandbox.stat(info.path)
                entries.append(_entry(posixpath.join(path, info.name), target))
        return entries

    async def make_dir(self, path: str) -> None:
        async with self._live() as sandbox:
            await sandbox.mkdir(path)

    async def remove(self, path: str) -> None:
        async with self._live() as sandbox:
            info = await sandbox.stat(path, follow_symlinks=False)
            if info.type == "directory" and PurePosixPath(sandbox.workspace).is_relative_to(await sandbox.realpath(path)):
                raise ValueError(f"{path} is the working directory, or holds it")
            await sandbox.remove(path)

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            return False
        return True

    async def realpath(self, path: str) -> str:
        async with self._live() as sandbox:
            return await sandbox.realpath(path)

    async def move(self, src: str, dst: str) -> None:
        async with self._live() as sandbox:
            await sandbox.mkdir(posixpath.dirname(dst))
            try:
                await sandbox.rename(src, dst)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                moved = await sandbox.run(["mv", "--", src, dst])
                if not moved.ok:
                    raise OSError(moved.stderr.strip()) from error


def _entry(path: str, info: FileInfo) -> FileEntry:
    size = info.size if info.type == "file" else None
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=info.type == "directory", size=size)


def _result_of(output: Output) -> CommandResult:
    if output.timed_out:
        raise WorkspaceTimeoutError("the command's time ran out", stdout=output.stdout, stderr=output.stderr)
    if output.truncated:
        message = f"the command wrote more than {LARGEST_OUTPUT} bytes"
        raise WorkspaceOutputLimitError(message, limit=LARGEST_OUTPUT, stdout=output.stdout, stderr=output.stderr)
    return CommandResult(exit_code=output.shell_status, stdout=output.stdout, stderr=output.stderr + remarks(output))
