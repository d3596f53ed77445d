"""Commands, finished and running."""

from __future__ import annotations

import os
import signal
import subprocess
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from . import _native
from ._calls import Operation, awaitable, blocking, nothing
from ._errors import LimitError
from ._values import StrPath, as_bytes

Command = str | Sequence[StrPath]


def argv_of(command: Command) -> list[str]:
    if isinstance(command, str):
        return ["/bin/sh", "-c", command]
    return [os.fsdecode(argument) for argument in command]


@dataclass(slots=True)
class Output:
    """A finished command.

    `returncode` is negative if a signal killed it. `limit` names the limit that it ran into, and
    `denials` say what it was refused. If `truncated` is set, a line in the output marks the gap.
    """

    returncode: int
    limit: Literal["time", "lifetime", "memory", "process", "disk"] | None
    duration: float
    denials: list[str]
    stdout_bytes: bytes
    stderr_bytes: bytes
    truncated: bool

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        """Whether it exited with 0 and ran into no limit."""
        return self.returncode == 0 and self.limit is None

    @property
    def timed_out(self) -> bool:
        return self.limit in ("time", "lifetime")

    @property
    def shell_status(self) -> int:
        """The status that a shell would report, which is 128 and the number for a signal."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode


def output_of(plain: Any) -> Output:
    (returncode, limit, duration, denials), stdout, stderr, truncated = plain
    return Output(returncode, limit, duration, denials, stdout, stderr, truncated)


def checked(output: Output, argv: list[str]) -> Output:
    if output.timed_out:
        raise subprocess.TimeoutExpired(argv, output.duration, output.stdout_bytes, output.stderr_bytes)
    if not output.ok:
        raise subprocess.CalledProcessError(output.returncode, argv, output.stdout, output.stderr)
    if output.truncated:
        raise LimitError("the output is longer than can be captured; raise capture_limit, or write it to a file")
    return output


class Chunk(NamedTuple):
    """A piece of a command's output."""

    stream: Literal["stdout", "stderr"]
    data: bytes


def chunk_of(plain: tuple[bool, bytes] | None) -> Chunk | None:
    if plain is None:
        return None
    is_stderr, data = plain
    return Chunk("stderr" if is_stderr else "stdout", data)


class BaseProcess:
    def __init__(self, native: _native.Process) -> None:
        self._native = native

    @property
    def returncode(self) -> int | None:
        """How it ended, once all of its output has been read, or it has ended detached."""
        return self._native.returncode()

    def close_stdin(self) -> None:
        self._native.close_stdin()

    def send_signal(self, number: int) -> None:
        """Signals its process group."""
        self._native.signal(number)

    def kill(self) -> None:
        """Kills all of its processes."""
        self._native.signal(signal.SIGKILL)

    def resize(self, rows: int, columns: int) -> None:
        self._native.resize(rows, columns)

    def detach(self) -> None:
        """Lets it run on when this object is gone. Only its recent output is kept from now on."""
        self._native.detach()

    def recent_output(self) -> bytes:
        """The last 256 KiB that it has written since it was detached."""
        return self._native.recent_output()

    def _read(self) -> Operation[Chunk | None]:
        """Returns the next piece of output, or `None` at the end."""
        return Operation(self._native.read(), chunk_of)

    def _write(self, data: str | bytes) -> Operation[None]:
        """Writes to its input, which `stdin=True` or a terminal keeps open."""
        return Operation(self._native.write(as_bytes(data)), nothing)

    def _wait(self) -> Operation[Output]:
        """Waits for the end, and returns the output that has not been read. Interrupting this kills it."""
        return Operation(self._native.wait(), output_of)


class Process(BaseProcess):
    """A running command, which yields its output. It is killed when its `with` block ends, or it is collected."""

    read = blocking(BaseProcess._read)
    write = blocking(BaseProcess._write)
    wait = blocking(BaseProcess._wait)

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self.read, None)

    def __enter__(self) -> Process:  # noqa: PYI034
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()


class AsyncProcess(BaseProcess):
    """The asyncio form of `Process`."""

    read = awaitable(BaseProcess._read)
    write = awaitable(BaseProcess._write)
    wait = awaitable(BaseProcess._wait)

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while chunk := await self.read():
            yield chunk

    async def __aenter__(self) -> AsyncProcess:  # noqa: PYI034
        return self

    async def __aexit__(self, *_: object) -> None:
        self.kill()
