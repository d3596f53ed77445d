"""The cache of OCI images, which needs no container engine."""

import asyncio
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._calls import Operation, awaitable, blocking, nothing
from ._operations import BaseSandbox
from ._options import Options, begin_creation
from ._values import StrPath


@dataclass(frozen=True)
class Image:
    """An image in the cache. After a commit, `left_out` names the files that held a secret.

    After a build, `notes` says what was left out.
    """

    name: str
    id: str
    size: int
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def committed(plain: Any) -> Image:
    (name, id, size), left_out = plain
    return Image(name, id, size, [os.fspath(path) for path in left_out])


def built(plain: Any) -> Image:
    (name, id, size), notes = plain
    return Image(name, id, size, notes=notes)


class BaseImageStore:
    def __init__(self) -> None:
        self._native = _native.Images()

    def _list(self) -> Operation[Sequence[Image]]:
        return Operation(self._native.list(), lambda rows: [Image(*row) for row in rows])

    def _pull(self, name: str) -> Operation[Image]:
        return Operation(self._native.pull(name), lambda row: Image(*row))

    def _load(self, path: StrPath, name: str) -> Operation[Image]:
        """Imports an archive or a directory under this name."""
        return Operation(self._native.load(path, name), lambda row: Image(*row))

    def _commit(self, sandbox: BaseSandbox, name: str) -> Operation[Image]:
        """Makes an image of what root has installed in a running sandbox."""
        return Operation(self._native.commit(sandbox._native, name), committed)

    def _build(
        self,
        directory: StrPath,
        name: str,
        *,
        file: StrPath | None = None,
        target: str | None = None,
        args: Mapping[str, str] | None = None,
        cache: bool = True,
        rules: Options | None = None,
    ) -> Operation[Image]:
        """Builds a Dockerfile. It has the network, the limits and the audit trail of a sandbox with the options `rules`."""
        asked = {"directory": directory, "name": name, "file": file, "target": target, "args": dict(args or {}), "cache": cache}
        loop = asyncio.get_running_loop() if isinstance(self, AsyncImageStore) else None
        return Operation(begin_creation(rules or {}, loop, lambda options: self._native.build(asked, options)), built)

    def _configuration(self, name: str) -> Operation[dict[str, Any]]:
        """An image's configuration, as the OCI specification has it."""
        return Operation(self._native.configuration(name), lambda text: dict(json.loads(text)))

    def _remove(self, name: str) -> Operation[None]:
        return Operation(self._native.remove(name), nothing)


class ImageStore(BaseImageStore):
    """The images that the option `image` finds, which are those of `cofferdam image`."""

    list = blocking(BaseImageStore._list)
    pull = blocking(BaseImageStore._pull)
    load = blocking(BaseImageStore._load)
    commit = blocking(BaseImageStore._commit)
    build = blocking(BaseImageStore._build)
    configuration = blocking(BaseImageStore._configuration)
    remove = blocking(BaseImageStore._remove)


class AsyncImageStore(BaseImageStore):
    """The asyncio form of `ImageStore`."""

    list = awaitable(BaseImageStore._list)
    pull = awaitable(BaseImageStore._pull)
    load = awaitable(BaseImageStore._load)
    commit = awaitable(BaseImageStore._commit)
    build = awaitable(BaseImageStore._build)
    configuration = awaitable(BaseImageStore._configuration)
    remove = awaitable(BaseImageStore._remove)
