"""The tools for a model, and the Python session."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from . import _native
from ._calls import Operation, awaitable, blocking, nothing


@dataclass(frozen=True)
class Picture:
    mime_type: str
    data: bytes = field(repr=False)


def pictures_of(images: list[dict[str, str]]) -> list[Picture]:
    return [Picture(image["mime_type"], base64.b64decode(image["data"])) for image in images]


@dataclass(frozen=True)
class Reply:
    """What to show the model. `is_error` is set for wrong arguments, a denial and a failed command."""

    text: str
    is_error: bool
    images: list[Picture]


def reply_of(plain: str) -> Reply:
    text, is_error, images = json.loads(plain)
    return Reply(text, is_error, pictures_of(images))


class BaseToolbox:
    def __init__(self, sandbox: _native.Sandbox) -> None:
        # This keeps the sandbox among those that are closed at exit.
        self._sandbox = sandbox
        self._native = _native.Toolbox(sandbox)

    @property
    def instructions(self) -> str:
        """What a model's system prompt should say about this sandbox."""
        return self._native.instructions()

    def definitions(self, dialect: Literal["gemini", "strict"] | None = None) -> list[dict[str, Any]]:
        """Returns the `name`, `description` and `parameters` of each tool that the policy does not deny."""
        return list(json.loads(self._native.definitions(dialect)))

    def _call(self, name: str, arguments: Mapping[str, Any] | str) -> Operation[Reply]:
        """Calls a tool with the arguments that a model gave, parsed or as JSON."""
        text = arguments if isinstance(arguments, str) else json.dumps(dict(arguments))
        return Operation(self._native.call(name, text), reply_of)


class Toolbox(BaseToolbox):
    """A sandbox as tools for any model."""

    call = blocking(BaseToolbox._call)


class AsyncToolbox(BaseToolbox):
    """The asyncio form of `Toolbox`."""

    call = awaitable(BaseToolbox._call)


@dataclass(frozen=True)
class CellError:
    name: str
    message: str
    traceback: str


@dataclass(frozen=True)
class Table:
    """The first 100 rows and 50 columns of a data frame. The counts are those of the whole frame."""

    columns: list[str]
    rows: list[list[Any]]
    row_count: int
    column_count: int


@dataclass(frozen=True)
class Cell:
    """The result of running some Python. `text` is all of it but the pictures, as a model is shown it.

    `value` is the `repr` of the last expression. `crash` says what ended the session during this cell,
    and `earlier_crash` what had ended it before, so that this cell ran without the earlier variables.
    """

    output: str
    value: str | None
    error: CellError | None
    tables: list[Table]
    images: list[Picture]
    timed_out: bool
    crash: str | None
    earlier_crash: str | None
    text: str = field(repr=False)

    @property
    def ok(self) -> bool:
        return not (self.error or self.crash or self.timed_out)


def cell_of(plain: str) -> Cell:
    fields, text = json.loads(plain)
    fields["error"] = fields["error"] and CellError(**fields["error"])
    fields["tables"] = [Table(**table) for table in fields["tables"]]
    fields["images"] = pictures_of(fields["images"])
    return Cell(text=text, **fields)


class BaseInterpreter:
    def __init__(self, sandbox: _native.Sandbox) -> None:
        # This keeps the sandbox among those that are closed at exit.
        self._sandbox = sandbox
        self._native = _native.Interpreter(sandbox)

    def interrupt(self) -> None:
        """Raises `KeyboardInterrupt` in the running cell. Call it from another thread or task."""
        self._native.interrupt()

    def _run(self, code: str, *, timeout: float = 120) -> Operation[Cell]:
        """Runs a cell. The time-out, Ctrl-C and cancelling all interrupt it, and keep the variables."""
        return Operation(self._native.run(code, timeout), cell_of)

    def _restart(self) -> Operation[None]:
        """Ends the session, so that the next cell starts afresh."""
        return Operation(self._native.restart(), nothing)


class Interpreter(BaseInterpreter):
    """A Python session in the sandbox, which keeps its variables. It needs only `python3` there."""

    run = blocking(BaseInterpreter._run)
    restart = blocking(BaseInterpreter._restart)


class AsyncInterpreter(BaseInterpreter):
    """The asyncio form of `Interpreter`."""

    run = awaitable(BaseInterpreter._run)
    restart = awaitable(BaseInterpreter._restart)
