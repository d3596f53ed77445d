"""Plain values that the native module sends as JSON."""

from __future__ import annotations

import json
import os
import posixpath
from dataclasses import dataclass
from typing import Any, Literal

StrPath = str | os.PathLike[str]


def decode_path(value: Any) -> str:
    """A path that is not UTF-8 arrives as its bytes, and is given as `os.fsdecode` gives it."""
    return value if isinstance(value, str) else os.fsdecode(bytes(value["Unix"]))


def as_bytes(data: str | bytes) -> bytes:
    return data.encode() if isinstance(data, str) else data


@dataclass(frozen=True)
class FileInfo:
    """Facts about a file in a sandbox. `modified` is in seconds since 1970."""

    path: str
    type: Literal["file", "directory", "symlink", "special"]
    size: int
    mode: int
    modified: float
    link_target: str | None

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)


def file_info(fields: dict[str, Any]) -> FileInfo:
    time = fields["modified"]
    target = fields["link_target"]
    return FileInfo(
        path=decode_path(fields["path"]),
        type=fields["file_type"],
        size=fields["size"],
        mode=fields["mode"],
        modified=time["secs_since_epoch"] + time["nanos_since_epoch"] / 1e9,
        link_target=None if target is None else decode_path(target),
    )


@dataclass(frozen=True)
class Transfer:
    """What a copy moved. It skips sockets, pipes, devices and links that lead out of the tree."""

    files: list[str]
    size: int
    skipped: list[str]


def transfer(text: str) -> Transfer:
    fields = json.loads(text)
    files = [decode_path(path) for path in fields["files"]]
    return Transfer(files, fields["size"], [decode_path(path) for path in fields["skipped"]])


@dataclass(frozen=True)
class Usage:
    """What a sandbox is using now. Memory and disk are in bytes."""

    memory: int
    disk: int
    processes: int


@dataclass(frozen=True)
class Change:
    """One changed path, relative to the workspace. `withheld` says why an apply leaves it out, if it does.

    `link_target` is what a new or changed link leads to.
    """

    path: str
    kind: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink", "special"]
    ignored: bool
    withheld: str | None
    link_target: str | None = None


def change_of(fields: dict[str, Any]) -> Change:
    path = decode_path(fields["path"])
    target = None if fields["link_target"] is None else decode_path(fields["link_target"])
    return Change(path, fields["kind"], fields["file_type"], fields["is_ignored"], fields["withheld"], target)
