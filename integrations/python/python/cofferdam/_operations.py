"""What both forms of a sandbox can do."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _native
from ._calls import Operation, nothing
from ._history import History, Rewound, rewound_of
from ._native import Call, Port
from ._options import PolicySource, load_policy
from ._process import Command, Output, argv_of, checked, output_of
from ._values import FileInfo, StrPath, Transfer, Usage, as_bytes, file_info, transfer
from ._work import BaseChanges, Snapshot, Synced, synced_of


class BaseSandbox:
    _handle: _native.Sandbox | None = None
    # A named sandbox belongs to its supervisor, so closing only disconnects from it.
    _name: str | None = None

    @property
    def _native(self) -> _native.Sandbox:
        if self._handle is None:
            raise RuntimeError('the sandbox is not open; an AsyncSandbox opens with "await" or "async with"')
        return self._handle

    def _fact(self, name: str) -> Any:
        return json.loads(self._native.facts())[name]

    @property
    def id(self) -> str:
        return str(self._fact("id"))

    @property
    def work_id(self) -> str | None:
        """The id of its work in the store, if that is saved. It is `id`, unless it goes on with earlier work."""
        work_id: str | None = self._fact("work_id")
        return work_id

    @property
    def name(self) -> str | None:
        """Its name, if it is a named sandbox."""
        return self._name

    @property
    def backend(self) -> str:
        return str(self._fact("backend"))

    @property
    def workspace(self) -> str:
        """Where the workspace is, inside. Relative paths start there."""
        return os.fspath(self._native.directories()[0])

    @property
    def host_directory(self) -> Path | None:
        return self._native.directories()[1]

    @property
    def hidden(self) -> Sequence[str]:
        """The workspace's paths that are hidden, because they may hold secrets."""
        return tuple(self._fact("hidden"))

    @property
    def notes(self) -> Sequence[str]:
        """What else a user should know about this sandbox, one sentence each."""
        return tuple(self._fact("notes"))

    @property
    def enforcement(self) -> dict[str, str]:
        """For each restriction, whether it is held by the "kernel", is "monitored" or is "absent"."""
        return {entry["restriction"]: entry["level"] for entry in self._fact("enforcement")}

    @property
    def ending(self) -> str | None:
        """What has ended it, such as "lifetime" or "destroyed". It is `None` while it runs."""
        return self._native.ending()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id if self._handle else 'not open'}>"

    def _run(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        input: str | bytes | None = None,
        user: str | None = None,
        check: bool = False,
        capture_limit: int | None = None,
    ) -> Operation[Output]:
        """Runs a command to its end. A string is a shell script, and a list is a program with its arguments.

        A failure or a time-out is part of the result. With `check`, it raises `subprocess`'s errors. Of
        each output, the first and the last half of `capture_limit` are kept, which is 8 MiB by default.
        """
        argv = argv_of(command)
        variables = None if env is None else dict(env)
        data = None if input is None else as_bytes(input)
        call = self._native.run(_native.Command(argv, cwd, variables, timeout, user, data, False, None, capture_limit))
        if check:
            return Operation(call, lambda plain: checked(output_of(plain), argv))
        return Operation(call, output_of)

    def _spawn(
        self,
        command: Command,
        cwd: StrPath | None,
        env: Mapping[str, str] | None,
        timeout: float | None,
        user: str | None,
        stdin: bool,
        terminal: tuple[int, int] | None,
    ) -> Call:
        variables = None if env is None else dict(env)
        return self._native.spawn(_native.Command(argv_of(command), cwd, variables, timeout, user, None, stdin, terminal, None))

    def _read(self, path: StrPath) -> Operation[bytes]:
        """Reads a file of up to 256 MiB. Use `copy_out` or `read_range` for a larger one."""
        return Operation(self._native.read(path), bytes)

    def _read_text(self, path: StrPath, encoding: str = "utf-8") -> Operation[str]:
        return Operation(self._native.read(path), lambda data: str(data, encoding))

    def _read_range(self, path: StrPath, offset: int, length: int) -> Operation[bytes]:
        return Operation(self._native.read_range(path, offset, length), bytes)

    def _write(self, path: StrPath, data: str | bytes) -> Operation[None]:
        """Creates or replaces a file, with its parents. If that fails, the file keeps its old content."""
        return Operation(self._native.write(path, as_bytes(data)), nothing)

    def _append(self, path: StrPath, data: str | bytes) -> Operation[None]:
        return Operation(self._native.append(path, as_bytes(data)), nothing)

    def _stat(self, path: StrPath, *, follow_symlinks: bool = True) -> Operation[FileInfo]:
        return Operation(self._native.stat(path, follow_symlinks), lambda text: file_info(json.loads(text)))

    def _list(self, path: StrPath = ".") -> Operation[Sequence[FileInfo]]:
        """Describes a directory's entries, sorted by name, without following links."""
        return Operation(self._native.list(path), lambda text: [file_info(entry) for entry in json.loads(text)])

    def _remove(self, path: StrPath) -> Operation[None]:
        """Removes a file, a link, or a directory with all that is in it."""
        return Operation(self._native.remove(path), nothing)

    def _mkdir(self, path: StrPath) -> Operation[None]:
        """Makes a directory and its parents, unless it exists."""
        return Operation(self._native.create_dir(path), nothing)

    def _rename(self, source: StrPath, destination: StrPath) -> Operation[None]:
        return Operation(self._native.rename(source, destination), nothing)

    def _chmod(self, path: StrPath, mode: int) -> Operation[None]:
        return Operation(self._native.set_mode(path, mode), nothing)

    def _realpath(self, path: StrPath) -> Operation[str]:
        return Operation(self._native.real_path(path), str)

    def _copy_in(self, host_path: StrPath, path: StrPath) -> Operation[Transfer]:
        """Copies a host file or tree of any size. Nothing in it is hidden."""
        return Operation(self._native.copy_in(host_path, path), transfer)

    def _copy_out(self, path: StrPath, host_path: StrPath) -> Operation[Transfer]:
        return Operation(self._native.copy_out(path, host_path), transfer)

    def _snapshot(self, *, environment: bool = False, step: int | None = None) -> Operation[Snapshot]:
        """Records the workspace, as it is or was at a `step`. `environment` adds the home and what root has installed."""
        return Operation(self._native.snapshot(environment, step), Snapshot)

    def _history(self) -> Operation[History]:
        """Lists the steps so far. One is made whenever a command has changed files."""
        return Operation(self._native.history(), History)

    def _rewind(self, step: int) -> Operation[Rewound]:
        """Puts the files back as they were at a step, where 0 is the start. That is a step itself."""
        return Operation(self._native.rewind(step), rewound_of)

    def _revert(self, step: int) -> Operation[Rewound]:
        """Takes one step out and keeps the later changes, or raises `ConflictError` and changes nothing."""
        return Operation(self._native.revert(step), rewound_of)

    def _restore(self, snapshot: Snapshot) -> Operation[None]:
        if not isinstance(snapshot, Snapshot):
            raise TypeError(f"restore takes a Snapshot, not {type(snapshot).__name__}")
        return Operation(self._native.restore(snapshot._native), nothing)

    def _sync(self, *, ignored: bool = False) -> Operation[Synced]:
        """Brings in the directory's newer files and commits, or raises `SyncConflictError` and changes nothing."""
        return Operation(self._native.sync(ignored), synced_of)

    def _needs_sync(self) -> Operation[bool]:
        """Tells whether the directory has changed since the last sync looked at it."""
        return Operation(self._native.needs_sync(), bool)

    def _resume_work(self, work: BaseChanges) -> Operation[Sequence[str]]:
        """Carries on with saved work, before the first command. Returns the paths that could not be put back."""
        if not isinstance(work, BaseChanges):
            raise TypeError(f"resume_work takes what WorkStore.changes returns, not {type(work).__name__}")
        return Operation(self._native.resume_work(work._native), lambda paths: [os.fspath(path) for path in paths])

    def _replace_policy(self, policy: PolicySource) -> Operation[None]:
        """Replaces the rules, beneath the same ceiling."""
        return Operation(self._native.replace_policy(load_policy(policy)), nothing)

    def _extend_lifetime(self, seconds: float) -> Operation[None]:
        return Operation(self._native.extend_lifetime(seconds), nothing)

    def _forward_port(self, port: int, host_port: int = 0) -> Operation[Port]:
        """Lets the host reach a port of the sandbox, for as long as the result is kept."""
        return Operation(self._native.forward_port(port, host_port), lambda forwarded: forwarded)

    def _usage(self) -> Operation[Usage]:
        return Operation(self._native.usage(), lambda plain: Usage(*plain))

    def _stop(self) -> Operation[None]:
        """Ends every process. Files and changes can still be read until it is closed."""
        return Operation(self._native.stop(), nothing)
