"""Changes, snapshots and saved work."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from . import _native
from ._calls import Operation, awaitable, blocking, nothing, wait_for
from ._values import StrPath, decode_path


def default_store() -> Path:
    """The command line's store, so that `cofferdam diff` and `cofferdam apply` find the work."""
    state = os.environ.get("XDG_STATE_HOME", "")
    return Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "cofferdam")


@dataclass(frozen=True)
class Change:
    """One changed path, relative to the workspace. `withheld` says why an apply leaves it out, if it does."""

    path: str
    kind: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink", "special"]
    ignored: bool
    withheld: str | None


def change_of(fields: dict[str, Any]) -> Change:
    path = decode_path(fields["path"])
    return Change(path, fields["kind"], fields["file_type"], fields["is_ignored"], fields["withheld"])


@dataclass(frozen=True)
class Applied:
    """`merged` files hold both sides' edits. `kept` ones are ignored files whose host version has stayed."""

    merged: list[str]
    kept: list[str]
    notes: list[str]
    saved_as: str | None


def applied_of(text: str) -> Applied:
    fields = json.loads(text)
    merged = [decode_path(path) for path in fields["merged"]]
    kept = [decode_path(path) for path in fields["kept"]]
    return Applied(merged, kept, fields["notes"], fields["saved_as"])


class BaseChanges:
    def __init__(self, native: _native.Changes) -> None:
        self._native = native
        described, notes = json.loads(native.describe())
        changes = [change_of(fields) for fields in described]
        self._applicable = [change for change in changes if change.withheld is None]
        self.withheld = [change for change in changes if change.withheld is not None]
        self.notes: list[str] = notes

    def __iter__(self) -> Iterator[Change]:
        return iter(self._applicable)

    def __len__(self) -> int:
        return len(self._applicable)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._applicable})"

    def _patch(self) -> Operation[bytes]:
        """Returns a patch for `git apply`, which cannot hold commits or empty directories."""
        return Operation(self._native.patch(), bytes)

    def _apply(
        self,
        directory: StrPath | None = None,
        *,
        paths: Sequence[StrPath] | None = None,
        merge: bool = True,
        ignored: bool = False,
    ) -> Operation[Applied]:
        """Makes all of the changes or none, by default in the directory that the work started on.

        As `cofferdam apply` does, it merges edits that do not overlap and leaves out the files that git
        ignores. It raises `ConflictError` if the host has changed the same lines.
        """
        target = self._native.directory if directory is None else directory
        if target is None:
            raise ValueError("the work started on no host directory, so name one")
        return Operation(self._native.apply(target, paths, merge, ignored), applied_of)


class Changes(BaseChanges):
    """The changes at one moment. It yields those that are not `withheld`, and outlives its sandbox."""

    patch = blocking(BaseChanges._patch)
    apply = blocking(BaseChanges._apply)


class AsyncChanges(BaseChanges):
    """The asyncio form of `Changes`."""

    patch = awaitable(BaseChanges._patch)
    apply = awaitable(BaseChanges._apply)


class Snapshot:
    """A workspace at one moment. Give it to `restore`, or to a new sandbox as its `workspace`."""

    def __init__(self, native: _native.Snapshot) -> None:
        self._native = native

    @staticmethod
    def open(file: StrPath) -> Snapshot:
        return Snapshot(wait_for(_native.Snapshot.open(file)))

    def save(self, file: StrPath) -> None:
        """Writes all of it to a file, which opens on any machine."""
        wait_for(self._native.save(file))


@dataclass(frozen=True)
class SavedWork:
    """The work of one sandbox, under that sandbox's id. `saved_at` is in seconds since 1970."""

    id: str
    state: str
    directory: Path | None
    agent: str
    task: str
    saved_at: float
    file_count: int


class BaseWorkStore:
    def __init__(self, directory: StrPath | None = None) -> None:
        self._native = _native.Store(default_store() if directory is None else directory)

    def __contains__(self, id: str) -> bool:
        return self._native.contains(id)

    def _list(self) -> Operation[Sequence[SavedWork]]:
        """Lists the saved work. A sandbox that changed nothing has none."""
        return Operation(self._native.list(), lambda rows: [SavedWork(*row) for row in rows])

    def _undo(self, id: str, directory: StrPath | None = None) -> Operation[Applied]:
        """Takes back the work's last apply, unless one of its files has been changed since."""
        return Operation(self._native.undo(id, directory), applied_of)

    def _remove(self, id: str) -> Operation[None]:
        return Operation(self._native.remove(id), nothing)


class WorkStore(BaseWorkStore):
    """Where the option `save_work` saves. By default, that is the command line's store."""

    list = blocking(BaseWorkStore._list)
    undo = blocking(BaseWorkStore._undo)
    remove = blocking(BaseWorkStore._remove)

    def changes(self, id: str) -> Changes:
        return Operation(self._native.changes(id), Changes).wait()


class AsyncWorkStore(BaseWorkStore):
    """The asyncio form of `WorkStore`."""

    list = awaitable(BaseWorkStore._list)
    undo = awaitable(BaseWorkStore._undo)
    remove = awaitable(BaseWorkStore._remove)

    async def changes(self, id: str) -> AsyncChanges:
        return await Operation(self._native.changes(id), AsyncChanges).wait_async()
