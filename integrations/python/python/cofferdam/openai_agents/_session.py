"""One session of the SDK, in one sandbox."""

from __future__ import annotations

import io
import os
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from agents.sandbox.errors import (
    ExecTimeoutError,
    ExecTransportError,
    WorkspaceArchiveReadError,
    WorkspaceArchiveWriteError,
    WorkspaceReadNotFoundError,
    WorkspaceStartError,
)
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.session.pty_types import (
    PTY_PROCESSES_MAX,
    PtyExecUpdate,
    allocate_pty_process_id,
    clamp_pty_yield_time_ms,
    resolve_pty_write_yield_time_ms,
)
from agents.sandbox.session.tar_workspace import workspace_tar_exclude_args
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import UnsafeTarMemberError, validate_tar_bytes

from .. import AsyncSandbox, AsyncWorkStore, LimitError, Options, Port, SandboxError
from .._adapters import failure_to_start, remarks
from ._commands import InteractiveCommand

LARGEST_OUTPUT = 256 << 20
TERMINAL_SIZE = (24, 80)


class CofferdamSessionState(SandboxSessionState):
    """What the SDK stores of a session. Work on a host directory is saved under `sandbox_id`."""

    type: Literal["cofferdam"] = "cofferdam"
    version: Literal[1] = 1
    sandbox_id: str | None = None
    # This is known only once the sandbox is closed. It tells work that has been removed from no work.
    has_saved_work: bool = False


class CofferdamSession(BaseSandboxSession):
    state: CofferdamSessionState

    def __init__(self, state: CofferdamSessionState, options: Options) -> None:
        self.state = state
        has_directory = isinstance(options.get("workspace"), str | os.PathLike)
        self._options: Options = {"save_work": has_directory, **options}
        # Restoring a whole tree over a host directory would undo what the user has done there since.
        self._has_directory = has_directory
        self._sandbox = AsyncSandbox()
        self._is_open = False
        self._commands: dict[int, InteractiveCommand] = {}
        self._ports: dict[int, Port] = {}

    def _store(self) -> AsyncWorkStore | None:
        place = self._options["save_work"]
        if isinstance(place, bool):
            return AsyncWorkStore() if place else None
        return AsyncWorkStore(place)

    async def _ensure_backend_started(self) -> None:
        if await self.running():
            self._set_start_state_preserved(True)
            return
        manifest = self.state.manifest
        options = self._options.copy()
        options["env"] = {**options.get("env", {}), **await manifest.environment.resolve()}
        options.setdefault("at", manifest.root)
        self._sandbox = await AsyncSandbox(**options)
        self._is_open = True
        if self._sandbox.workspace != manifest.root:
            self.state.manifest = manifest.model_copy(update={"root": self._sandbox.workspace})
        if self._has_directory and self.state.workspace_root_ready:
            await self._resume_saved_work()

    async def _after_start(self) -> None:
        self.state.sandbox_id = self._sandbox.id
        self.state.has_saved_work = False

    async def _resume_saved_work(self) -> None:
        store = self._store()
        root = Path(self._sandbox.workspace)
        if store is None and self._options.get("mode", "cow") == "cow":
            raise WorkspaceStartError(path=root, message="the session's work was not saved, so it cannot be resumed")
        id = self.state.sandbox_id
        if store is not None and id is not None and (id in store or self.state.has_saved_work):
            left_out = await self._sandbox.resume_work(await store.changes(id))
            if left_out:
                raise WorkspaceStartError(path=root, message=f"{left_out[0]} cannot be put back; apply the saved work first")
        self._set_start_state_preserved(True, system=False)

    async def _after_start_failed(self) -> None:
        self._is_open = False
        await self._sandbox.close()

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        return is_running

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _persist_snapshot(self) -> None:
        if not self._has_directory:
            await super()._persist_snapshot()

    async def _shutdown_backend(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self._ports.clear()
        await self._sandbox.close()
        if (store := self._store()) is not None:
            self.state.has_saved_work = self._sandbox.id in store

    async def running(self) -> bool:
        return self._is_open and self._sandbox.ending is None

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """The SDK keeps its file tools within the workspace and the manifest's grants, through links too."""
        normal = self.normalize_path(path, for_write=for_write)
        self.normalize_path(await self._sandbox.realpath(normal), for_write=for_write)
        return normal

    async def _run(self, command: Sequence[str | Path], timeout: float | None = None, input: bytes | None = None) -> ExecResult:
        try:
            output = await self._sandbox.run(command, timeout=timeout, input=input, capture_limit=LARGEST_OUTPUT)
        except (FileNotFoundError, PermissionError) as error:
            output = failure_to_start(error)
        except SandboxError as error:
            raise ExecTransportError(command=command, cause=error, message=str(error)) from error
        if output.timed_out:
            raise ExecTimeoutError(command=command, timeout_s=timeout)
        if output.truncated:
            raise ExecTransportError(command=command, message="its output exceeds 256 MiB")
        stderr = output.stderr_bytes + remarks(output).encode()
        return ExecResult(stdout=output.stdout_bytes, stderr=stderr, exit_code=output.shell_status)

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self._run(command, timeout)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        try:
            target = await (self._check_read_with_exec(path, user=user) if user else self._validate_path_access(path))
            return io.BytesIO(await self._sandbox.read(target))
        except FileNotFoundError as error:
            raise WorkspaceReadNotFoundError(path=path, cause=error) from error
        except OSError as error:
            raise WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        content = coerce_write_payload(path=path, data=data).stream.read()
        try:
            target = await (
                self._check_write_with_exec(path, user=user) if user else self._validate_path_access(path, for_write=True)
            )
            await self._sandbox.write(target, content)
        except (OSError, LimitError) as error:
            raise WorkspaceArchiveWriteError(path=path, cause=error, message=str(error)) from error

    async def persist_workspace(self) -> io.IOBase:
        excluded = " ".join(workspace_tar_exclude_args(self))
        result = await self._run(["sh", "-c", f"tar {excluded} -cf - ."])
        if not result.ok():
            context = {"stderr": result.stderr.decode(errors="replace")}
            raise WorkspaceArchiveReadError(path=Path(self._sandbox.workspace), context=context)
        return io.BytesIO(result.stdout)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = Path(self._sandbox.workspace)
        archive = data.read()
        try:
            validate_tar_bytes(archive)
        except (UnsafeTarMemberError, tarfile.TarError) as error:
            raise WorkspaceArchiveWriteError(path=root, cause=error) from error
        result = await self._run(["tar", "-xf", "-"], input=archive)
        if not result.ok():
            raise WorkspaceArchiveWriteError(path=root, message=result.stderr.decode(errors="replace"))

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._ports:
            self._ports[port] = await self._sandbox.forward_port(port)
        return ExposedPortEndpoint(host="127.0.0.1", port=self._ports[port].port)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=user)
        if len(self._commands) >= PTY_PROCESSES_MAX:
            self._commands = {id: running for id, running in self._commands.items() if not running.has_ended}
        if len(self._commands) >= PTY_PROCESSES_MAX:
            return PtyExecUpdate(None, b"too many commands are running; end one first\n", 126, None)
        try:
            process = await self._sandbox.spawn(argv, timeout=timeout, terminal=TERMINAL_SIZE if tty else None)
        except (FileNotFoundError, PermissionError) as error:
            failure = failure_to_start(error)
            return PtyExecUpdate(None, failure.stderr_bytes, failure.returncode, None)
        id = allocate_pty_process_id(set(self._commands))
        self._commands[id] = InteractiveCommand(process, has_input=tty)
        milliseconds = 10_000 if yield_time_s is None else int(yield_time_s * 1000)
        return await self._update(id, clamp_pty_yield_time_ms(milliseconds), max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        command = self._resolve_pty_session_entry(pty_processes=self._commands, session_id=session_id)
        if chars:
            await command.write(chars)
        milliseconds = int((yield_time_s or 0) * 1000)
        wait = resolve_pty_write_yield_time_ms(yield_time_ms=milliseconds, input_empty=not chars)
        return await self._update(session_id, wait, max_output_tokens)

    async def _update(self, id: int, milliseconds: int, max_output_tokens: int | None) -> PtyExecUpdate:
        command = self._commands[id]
        try:
            update = await command.update(id, milliseconds / 1000, max_output_tokens)
        except BaseException:
            self._commands.pop(id, None)
            command.end()
            raise
        if update.exit_code is not None:
            self._commands.pop(id, None)
        return update

    async def pty_terminate_all(self) -> None:
        while self._commands:
            self._commands.popitem()[1].end()
