"""The steps of some work."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, overload

from ._values import Change, change_of


@dataclass(frozen=True)
class Cause:
    """Something that has led to a step. `exit` is the status that a shell would report, if that is known."""

    kind: Literal["command", "shell", "file", "sync", "rewind", "revert", "other"]
    command: str
    exit: int | None
    is_running: bool


@dataclass(frozen=True)
class Step:
    """The `files` that differ from the step before, with their `causes` and the `hosts` that were reached.

    `records` are its requests, denials and approvals. `first` is the oldest step that was merged into it.
    """

    step: int
    first: int
    time: str
    causes: list[Cause]
    files: list[Change]
    hosts: list[str]
    notes: list[str]
    audit: dict[str, Any] | None = field(repr=False)
    records: list[dict[str, Any]] = field(repr=False)


def step_of(fields: dict[str, Any]) -> Step:
    fields["causes"] = [Cause(**cause) for cause in fields["causes"]]
    fields["files"] = [change_of(change) for change in fields["files"]]
    return Step(**fields)


class History(Sequence[Step]):
    """The steps, from the oldest. `notes` say what else a user should know, such as why one is missing."""

    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        self._steps = [step_of(step) for step in fields["steps"]]
        self.notes: list[str] = fields["notes"]

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Step]: ...
    def __getitem__(self, index: int | slice) -> Step | Sequence[Step]:
        return self._steps[index]

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return f"History({self._steps})"


@dataclass(frozen=True)
class Rewound:
    """The `step` that a rewind or a revert has made, unless the files were as wanted already."""

    step: Step | None
    notes: list[str]


def rewound_of(text: str) -> Rewound:
    fields = json.loads(text)
    return Rewound(fields["step"] and step_of(fields["step"]), fields["notes"])
