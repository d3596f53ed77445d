"""Changes, snapshots and saved work."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import _native
from ._calls import Operation, awaitable, blocking, nothing, wait_for
from ._history import History, Rewound, rewound_of
from ._values import Change, StrPath, change_of, decode_path


@dataclass(frozen=True)
class Applied:
    """`merged` files hold both sides' edits. `kept` ones are ignored files whose host version has stayed.

    Files `on_a_branch` were not written, because their commits went to a branch that the notes name.
    """

    merged: list[str]
    kept: list[str]
    notes: list[str]
    saved_as: str | None
    on_a_branch: list[str] = field(default_factory=list)


def applied_of(text: str) -> Applied:
    fields = json.loads(text)
    merged = [decode_path(path) for path in fields["merged"]]
    kept = [decode_path(path) for path in fields["kept"]]
    on_a_branch = [decode_path(path) for path in fields["on_a_branch"]]
    return Applied(merged, kept, fields["notes"], fields["saved_as"], on_a_branch)


@dataclass(frozen=True)
class Synced:
    """The `files` that a sync wrote or removed, those that it `merged`, and the `branches` that it moved."""

    files: list[str]
    merged: list[str]
    branches: list[str]
    notes: list[str]


def synced_of(text: str) -> Synced:
    fields = json.loads(text)
    files = [decode_path(path) for path in fields["files"]]
    merged = [decode_path(path) for path in fields["merged"]]
    return Synced(files, merged, fields["branches"], fields["notes"])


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

    def _patch(self, *, ignored: bool = False) -> Operation[bytes]:
        """Returns a patch for `git apply`, which cannot hold commits or empty directories. `ignored` adds those files."""
        return Operation(self._native.patch(ignored), bytes)

    def _apply(
        self,
        directory: StrPath | None = None,
        *,
        paths: Sequence[StrPath] | None = None,
        merge: bool = True,
        ignored: bool = False,
        branch: str | None = None,
        approved_by: str | None = None,
    ) -> Operation[Applied]:
        """Makes all of the changes or none, by default in the directory that the work started on.

        As `cofferdam apply` does, it merges edits that do not overlap and leaves out the files that git
        ignores. It raises `ConflictError` if the host has changed the same lines. With `branch`, the work
        goes to a branch of that name and no file is touched, so there is never a conflict. Where the
        policy asks first, `approved_by` names the person who has agreed.
        """
        target = self._native.directory if directory is None else directory
        if target is None:
            raise ValueError("the work started on no host directory, so name one")
        return Operation(self._native.apply(target, paths, merge, ignored, branch, approved_by), applied_of)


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
        self._native = _native.Store(directory)

    def __contains__(self, id: str) -> bool:
        return self._native.contains(id)

    def _list(self) -> Operation[Sequence[SavedWork]]:
        """Lists the saved work. A sandbox that changed nothing has none."""
        return Operation(self._native.list(), lambda rows: [SavedWork(*row) for row in rows])

    def _workspace(self, id: str) -> Operation[Snapshot]:
        """Returns the `workspace` for a sandbox that goes on with the work, just as its last sandbox left it."""
        return Operation(self._native.workspace(id), Snapshot)

    def _history(self, id: str) -> Operation[History]:
        return Operation(self._native.history(id), History)

    def _report(self, id: str) -> Operation[str]:
        """Returns a self-contained HTML page with the work's steps."""
        return Operation(self._native.report(id), str)

    def _rewind(self, id: str, step: int) -> Operation[Rewound]:
        return Operation(self._native.rewind(id, step), rewound_of)

    def _revert(self, id: str, step: int) -> Operation[Rewound]:
        return Operation(self._native.revert(id, step), rewound_of)

    def _fork(self, id: str, step: int | None = None) -> Operation[str]:
        """Makes new work from a step, by default the newest, and returns its id."""
        return Operation(self._native.fork(id, step), str)

    def _undo(self, id: str, directory: StrPath | None = None) -> Operation[Applied]:
        """Takes back the work's last apply, unless one of its files has been changed since."""
        return Operation(self._native.undo(id, directory), applied_of)

    def _remove(self, id: str) -> Operation[None]:
        return Operation(self._native.remove(id), nothing)


class WorkStore(BaseWorkStore):
    """Where the option `save_work` saves. By default, that is the command line's store."""

    list = blocking(BaseWorkStore._list)
    workspace = blocking(BaseWorkStore._workspace)
    history = blocking(BaseWorkStore._history)
    report = blocking(BaseWorkStore._report)
    rewind = blocking(BaseWorkStore._rewind)
    revert = blocking(BaseWorkStore._revert)
    fork = blocking(BaseWorkStore._fork)
    undo = blocking(BaseWorkStore._undo)
    remove = blocking(BaseWorkStore._remove)

    def changes(self, id: str) -> Changes:
        return Operation(self._native.changes(id), Changes).wait()

    def changes_in(self, id: str, step: int) -> Changes:
        return Operation(self._native.changes_in(id, step), Changes).wait()


class AsyncWorkStore(BaseWorkStore):
    """The asyncio form of `WorkStore`."""

    list = awaitable(BaseWorkStore._list)
    workspace = awaitable(BaseWorkStore._workspace)
    history = awaitable(BaseWorkStore._history)
    report = awaitable(BaseWorkStore._report)
    rewind = awaitable(BaseWorkStore._rewind)
    revert = awaitable(BaseWorkStore._revert)
    fork = awaitable(BaseWorkStore._fork)
    undo = awaitable(BaseWorkStore._undo)
    remove = awaitable(BaseWorkStore._remove)

    async def changes(self, id: str) -> AsyncChanges:
        return await Operation(self._native.changes(id), AsyncChanges).wait_async()

    async def changes_in(self, id: str, step: int) -> AsyncChanges:
        return await Operation(self._native.changes_in(id, step), AsyncChanges).wait_async()
