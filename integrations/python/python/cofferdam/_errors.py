"""The errors that Python has no type for. A wrong argument or a missing file raises the usual one."""

from pathlib import Path


class SandboxError(Exception):
    """The sandbox could not do what was asked."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class UnavailableError(SandboxError):
    """This host or backend cannot make such a sandbox. The message names the fix."""


class EndedError(SandboxError):
    """The sandbox has been closed, has expired or was lost."""


class LimitError(SandboxError):
    """A limit leaves no room for the request."""


class AuditError(SandboxError):
    """The audit sink failed, so the action was refused or its end went unrecorded."""


class DeniedError(SandboxError, PermissionError):
    """The policy or an approver refused."""

    def __init__(self, message: str, rule: str, reason: str) -> None:
        super().__init__(message)
        self.args = (message, rule, reason)
        self.rule = rule
        self.reason = reason


class ConflictError(SandboxError):
    """The host or a later step has changed `paths` too, so nothing was applied or reverted, and no work is lost."""

    def __init__(self, message: str, paths: list[Path]) -> None:
        super().__init__(message, paths)
        self.paths = paths


class SyncConflictError(SandboxError):
    """The sandbox has changed `paths` too, so nothing was synced."""

    def __init__(self, message: str, paths: list[Path]) -> None:
        super().__init__(message, paths)
        self.paths = paths
