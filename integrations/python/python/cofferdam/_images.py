"""The cache of OCI images, which needs no container engine."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._calls import Operation, awaitable, blocking, nothing
from ._operations import BaseSandbox
from ._values import StrPath


@dataclass(frozen=True)
class Image:
    """An image in the cache. After a commit, `left_out` names the files that held a secret."""

    name: str
    id: str
    size: int
    left_out: list[str] = field(default_factory=list)


def committed(plain: Any) -> Image:
    (name, id, size), left_out = plain
    return Image(name, id, size, [os.fspath(path) for path in left_out])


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

    def _remove(self, name: str) -> Operation[None]:
        return Operation(self._native.remove(name), nothing)


class ImageStore(BaseImageStore):
    """The images that the option `image` finds, which are those of `cofferdam image`."""

    list = blocking(BaseImageStore._list)
    pull = blocking(BaseImageStore._pull)
    load = blocking(BaseImageStore._load)
    commit = blocking(BaseImageStore._commit)
    remove = blocking(BaseImageStore._remove)


class AsyncImageStore(BaseImageStore):
    """The asyncio form of `ImageStore`."""

    list = awaitable(BaseImageStore._list)
    pull = awaitable(BaseImageStore._pull)
    load = awaitable(BaseImageStore._load)
    commit = awaitable(BaseImageStore._commit)
    remove = awaitable(BaseImageStore._remove)
