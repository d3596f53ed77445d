"""The sandbox, in its blocking and its asyncio form."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import json
import logging
import os
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native
from ._calls import Operation, awaitable, blocking, nothing, wait_for
from ._errors import SandboxError
from ._operations import BaseSandbox
from ._options import Options, begin_creation, check_names
from ._process import AsyncProcess, Command, Process
from ._tools import AsyncInterpreter, AsyncToolbox, Interpreter, Toolbox
from ._values import StrPath
from ._work import AsyncChanges, Changes

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Form = TypeVar("Form", bound=BaseSandbox)

# The sandboxes that this process has created. A forked process has created none.
_owned: weakref.WeakSet[_native.Sandbox] = weakref.WeakSet()
os.register_at_fork(after_in_child=_owned.clear)


@atexit.register
def _close_all() -> None:
    """The end of the process would end them too, but would not finish their audit trails."""
    for sandbox in list(_owned):
        try:
            wait_for(sandbox.destroy())
        except Exception:
            logging.getLogger("cofferdam").exception("cannot close a sandbox")


def own(native: _native.Sandbox) -> _native.Sandbox:
    _owned.add(native)
    return native


def wrap(form: type[Form], native: _native.Sandbox, name: str | None = None) -> Form:
    sandbox = form.__new__(form)
    sandbox._handle = native
    sandbox._name = name
    return sandbox


def connection(form: type[Form], name: str) -> Operation[Form]:
    call = _native.Sandbox.connect(name)
    return Operation(call, lambda native: wrap(form, native, name))


def fork_of(form: type[Form], parent: BaseSandbox, environment: bool, step: int | None) -> Operation[Form]:
    return Operation(parent._native.fork(environment, step), lambda native: wrap(form, own(native)))


def closing(sandbox: BaseSandbox) -> Operation[None] | None:
    if sandbox._handle is None or sandbox._name is not None:
        sandbox._handle = None
        return None
    _owned.discard(sandbox._handle)
    return Operation(sandbox._handle.destroy(), nothing)


def needs_rescue(sandbox: BaseSandbox) -> bool:
    return sandbox._handle in _owned if sandbox._handle else False


@contextlib.contextmanager
def noting_work(error: BaseException) -> Iterator[Callable[[str | None], None]]:
    """Adds to an exception where the work is saved, or why it is not. It never replaces the exception."""
    notes = vars(error).setdefault("__notes__", [])

    def note(id: str | None) -> None:
        if id is not None:
            notes.append(f"the sandbox's work is saved as {id}; WorkStore and \"cofferdam apply\" find it")

    try:
        yield note
    except (SandboxError, OSError, ValueError) as failure:
        notes.append(f"the sandbox's work could not be saved: {failure}")


def event_of(text: str | None) -> dict[str, Any] | None:
    return None if text is None else dict(json.loads(text))


class Sandbox(BaseSandbox):
    """A disposable, confined place to work.

    With no `Options` it has an empty workspace, no network, none of your environment, and 15 minutes to
    live. Closing it discards its work, unless that was applied or `save_work` is set. An
    exception that leaves a `with` block saves it.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        self._handle = Operation(begin_creation(options, None), own).wait()

    @classmethod
    def connect(cls, name: str) -> Self:
        """Connects to a named sandbox, which runs on when this is closed."""
        return connection(cls, name).wait()

    run = blocking(BaseSandbox._run)
    read = blocking(BaseSandbox._read)
    read_text = blocking(BaseSandbox._read_text)
    read_range = blocking(BaseSandbox._read_range)
    write = blocking(BaseSandbox._write)
    append = blocking(BaseSandbox._append)
    stat = blocking(BaseSandbox._stat)
    list = blocking(BaseSandbox._list)
    remove = blocking(BaseSandbox._remove)
    mkdir = blocking(BaseSandbox._mkdir)
    rename = blocking(BaseSandbox._rename)
    chmod = blocking(BaseSandbox._chmod)
    realpath = blocking(BaseSandbox._realpath)
    copy_in = blocking(BaseSandbox._copy_in)
    copy_out = blocking(BaseSandbox._copy_out)
    snapshot = blocking(BaseSandbox._snapshot)
    restore = blocking(BaseSandbox._restore)
    history = blocking(BaseSandbox._history)
    rewind = blocking(BaseSandbox._rewind)
    revert = blocking(BaseSandbox._revert)
    sync = blocking(BaseSandbox._sync)
    needs_sync = blocking(BaseSandbox._needs_sync)
    resume_work = blocking(BaseSandbox._resume_work)
    replace_policy = blocking(BaseSandbox._replace_policy)
    extend_lifetime = blocking(BaseSandbox._extend_lifetime)
    forward_port = blocking(BaseSandbox._forward_port)
    usage = blocking(BaseSandbox._usage)
    stop = blocking(BaseSandbox._stop)

    def spawn(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        user: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        """Starts a command. `stdin` keeps its input open, and `terminal` gives it one of so many rows and columns."""
        return Operation(self._spawn(command, cwd, env, timeout, user, stdin, terminal), Process).wait()

    def changes(self) -> Changes:
        """Copies out what has changed in the workspace, to show or to apply."""
        return Operation(self._native.changes(), Changes).wait()

    def changes_in(self, step: int) -> Changes:
        """What one step has changed, to show."""
        return Operation(self._native.changes_in(step), Changes).wait()

    def fork(self, *, environment: bool = False, step: int | None = None) -> Sandbox:
        """Creates another sandbox with the workspace as it is now, or was at a `step`. The two share no later write."""
        return fork_of(Sandbox, self, environment, step).wait()

    def events(self) -> Iterator[dict[str, Any]]:
        """Yields each action from now on as an audit record, until the sandbox ends."""
        events = wait_for(self._native.events())
        return iter(lambda: Operation(events.next(), event_of).wait(), None)

    def tools(self) -> Toolbox:
        return Toolbox(self._native)

    def interpreter(self) -> Interpreter:
        return Interpreter(self._native)

    def as_async(self) -> AsyncSandbox:
        """The same sandbox, in its asyncio form."""
        return wrap(AsyncSandbox, self._native, self._name)

    def close(self) -> None:
        """Ends every process and removes every trace, but for work that is to be saved."""
        if operation := closing(self):
            operation.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None and needs_rescue(self):
                with noting_work(error) as note:
                    note(wait_for(self._native.keep_work()))
        finally:
            self.close()


class AsyncSandbox(BaseSandbox):
    """The asyncio form of `Sandbox`. It is created by `await AsyncSandbox()` or by `async with`."""

    def __init__(self, **options: Unpack[Options]) -> None:
        check_names(options)
        self._options = options
        self._opening = asyncio.Lock()

    async def _open(self) -> Self:
        if self._handle is None and self._name is None:
            async with self._opening:
                if self._handle is None:
                    call = begin_creation(self._options, asyncio.get_running_loop())
                    self._handle = await Operation(call, own).wait_async()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        return self._open().__await__()

    @classmethod
    async def connect(cls, name: str) -> Self:
        return await connection(cls, name).wait_async()

    run = awaitable(BaseSandbox._run)
    read = awaitable(BaseSandbox._read)
    read_text = awaitable(BaseSandbox._read_text)
    read_range = awaitable(BaseSandbox._read_range)
    write = awaitable(BaseSandbox._write)
    append = awaitable(BaseSandbox._append)
    stat = awaitable(BaseSandbox._stat)
    list = awaitable(BaseSandbox._list)
    remove = awaitable(BaseSandbox._remove)
    mkdir = awaitable(BaseSandbox._mkdir)
    rename = awaitable(BaseSandbox._rename)
    chmod = awaitable(BaseSandbox._chmod)
    realpath = awaitable(BaseSandbox._realpath)
    copy_in = awaitable(BaseSandbox._copy_in)
    copy_out = awaitable(BaseSandbox._copy_out)
    snapshot = awaitable(BaseSandbox._snapshot)
    restore = awaitable(BaseSandbox._restore)
    history = awaitable(BaseSandbox._history)
    rewind = awaitable(BaseSandbox._rewind)
    revert = awaitable(BaseSandbox._revert)
    sync = awaitable(BaseSandbox._sync)
    needs_sync = awaitable(BaseSandbox._needs_sync)
    resume_work = awaitable(BaseSandbox._resume_work)
    replace_policy = awaitable(BaseSandbox._replace_policy)
    extend_lifetime = awaitable(BaseSandbox._extend_lifetime)
    forward_port = awaitable(BaseSandbox._forward_port)
    usage = awaitable(BaseSandbox._usage)
    stop = awaitable(BaseSandbox._stop)

    async def spawn(
        self,
        command: Command,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        user: str | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
    ) -> AsyncProcess:
        call = self._spawn(command, cwd, env, timeout, user, stdin, terminal)
        return await Operation(call, AsyncProcess).wait_async()

    async def changes(self) -> AsyncChanges:
        return await Operation(self._native.changes(), AsyncChanges).wait_async()

    async def changes_in(self, step: int) -> AsyncChanges:
        return await Operation(self._native.changes_in(step), AsyncChanges).wait_async()

    async def fork(self, *, environment: bool = False, step: int | None = None) -> AsyncSandbox:
        return await fork_of(AsyncSandbox, self, environment, step).wait_async()

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        """Returns an iterator over each action from now on, until the sandbox ends."""
        events: _native.Events = await Operation(self._native.events(), lambda events: events).wait_async()

        async def each() -> AsyncIterator[dict[str, Any]]:
            while event := await Operation(events.next(), event_of).wait_async():
                yield event

        return each()

    def tools(self) -> AsyncToolbox:
        return AsyncToolbox(self._native)

    def interpreter(self) -> AsyncInterpreter:
        return AsyncInterpreter(self._native)

    def as_sync(self) -> Sandbox:
        """The same sandbox, in its blocking form."""
        return wrap(Sandbox, self._native, self._name)

    async def close(self) -> None:
        if operation := closing(self):
            await operation.wait_async()

    async def __aenter__(self) -> Self:
        return await self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None and needs_rescue(self):
                with noting_work(error) as note:
                    await Operation(self._native.keep_work(), note).wait_async()
        finally:
            await self.close()
