"""A disposable, confined place for an AI agent to work. Start from `Sandbox` or `AsyncSandbox`."""

from . import named
from ._callbacks import Approval, ApprovalRequest
from ._errors import (
    AuditError,
    ConflictError,
    DeniedError,
    EndedError,
    LimitError,
    SandboxError,
    SyncConflictError,
    UnavailableError,
)
from ._history import Cause, History, Rewound, Step
from ._images import AsyncImageStore, Image, ImageStore
from ._native import Policy, Port
from ._options import Options
from ._process import AsyncProcess, Chunk, Output, Process
from ._sandbox import AsyncSandbox, Sandbox
from ._tools import (
    AsyncInterpreter,
    AsyncToolbox,
    Cell,
    CellError,
    Interpreter,
    Picture,
    Reply,
    Table,
    Toolbox,
)
from ._values import Change, FileInfo, Transfer, Usage
from ._work import (
    Applied,
    AsyncChanges,
    AsyncWorkStore,
    Changes,
    SavedWork,
    Snapshot,
    Synced,
    WorkStore,
)

__all__ = [
    "Applied",
    "Approval",
    "ApprovalRequest",
    "AsyncChanges",
    "AsyncImageStore",
    "AsyncInterpreter",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncToolbox",
    "AsyncWorkStore",
    "AuditError",
    "Cause",
    "Cell",
    "CellError",
    "Change",
    "Changes",
    "Chunk",
    "ConflictError",
    "DeniedError",
    "EndedError",
    "FileInfo",
    "History",
    "Image",
    "ImageStore",
    "Interpreter",
    "LimitError",
    "Options",
    "Output",
    "Picture",
    "Policy",
    "Port",
    "Process",
    "Reply",
    "Rewound",
    "Sandbox",
    "SandboxError",
    "SavedWork",
    "Snapshot",
    "Step",
    "SyncConflictError",
    "Synced",
    "Table",
    "Toolbox",
    "Transfer",
    "UnavailableError",
    "Usage",
    "WorkStore",
    "named",
]
