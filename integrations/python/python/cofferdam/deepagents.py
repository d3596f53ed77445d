"""A sandbox for LangChain's Deep Agents. Install `cofferdam-sandbox[deepagents]`.

    agent = create_deep_agent(model, backend=CofferdamSandbox(workspace=".", policy="coding"))
"""

from __future__ import annotations

import posixpath
from typing import TYPE_CHECKING

from deepagents.backends.protocol import (
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
)
from deepagents.backends.sandbox import BaseSandbox

from . import AsyncSandbox, LimitError, Options, Output, Sandbox
from ._adapters import failure_to_start, remarks

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["CofferdamSandbox"]

FILE_ERRORS: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    ValueError: "invalid_path",
}


class CofferdamSandbox(BaseSandbox):
    """Uses the sandbox that you give it, or creates one from `Options`. Either way, that is `self.sandbox`.

    The framework's file tools run as scripts, so the sandbox needs `python3`.
    """

    def __init__(self, sandbox: Sandbox | AsyncSandbox | None = None, **options: Unpack[Options]) -> None:
        if sandbox is not None and options:
            raise TypeError("give a sandbox or the options for a new one, not both")
        self.sandbox = sandbox.as_sync() if isinstance(sandbox, AsyncSandbox) else sandbox or Sandbox(**options)

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        try:
            output = self.sandbox.run(_with_one_output(command), timeout=timeout or None)
        except PermissionError as error:
            output = failure_to_start(error)
        return _response(output)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """The base class would use a thread, which cancelling cannot stop."""
        try:
            output = await self.sandbox.as_async().run(_with_one_output(command), timeout=timeout or None)
        except PermissionError as error:
            output = failure_to_start(error)
        return _response(output)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = []
        for path, content in files:
            try:
                self.sandbox.write(_absolute(path), content)
                responses.append(FileUploadResponse(path))
            except (OSError, ValueError, LimitError) as error:
                responses.append(FileUploadResponse(path, error=_name_of(error)))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = []
        for path in paths:
            try:
                responses.append(FileDownloadResponse(path, content=self.sandbox.read(_absolute(path))))
            except (OSError, ValueError) as error:
                responses.append(FileDownloadResponse(path, error=_name_of(error)))
        return responses


def _with_one_output(command: str) -> str:
    return f"exec 2>&1; {command}"


def _response(output: Output) -> ExecuteResponse:
    text = output.stdout + output.stderr + remarks(output)
    return ExecuteResponse(text, exit_code=124 if output.timed_out else output.shell_status, truncated=output.truncated)


def _absolute(path: str) -> str:
    if not posixpath.isabs(path):
        raise ValueError(f"{path} is not an absolute path")
    return path


def _name_of(error: Exception) -> str:
    """A denial keeps its own text, which tells the model why."""
    return FILE_ERRORS.get(type(error), str(error))
