"""Each operation is written once. This makes its blocking method and its asyncio method."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from . import _native

Owner = TypeVar("Owner")
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Operation(Generic[Result]):
    """A native call that has not been made yet, and how to convert what it returns."""

    __slots__ = ("_call", "_convert")

    def __init__(self, call: _native.Call, convert: Callable[[Any], Result]) -> None:
        self._call = call
        self._convert = convert

    def wait(self) -> Result:
        return self._convert(self._call.wait())

    async def wait_async(self) -> Result:
        loop = asyncio.get_running_loop()
        finished = asyncio.Event()
        descriptor = self._call.start()
        try:
            loop.add_reader(descriptor, finished.set)
            try:
                await finished.wait()
            finally:
                loop.remove_reader(descriptor)
        except BaseException:
            self._call.cancel()
            raise
        return self.wait()


def nothing(_result: object) -> None:
    """The conversion for a call that has no result."""


def blocking(
    describe: Callable[Concatenate[Owner, Parameters], Operation[Result]],
) -> Callable[Concatenate[Owner, Parameters], Result]:
    @functools.wraps(describe)
    def method(self: Owner, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return describe(self, *args, **kwargs).wait()

    method.__name__ = method.__qualname__ = describe.__name__.lstrip("_")
    return method


def awaitable(
    describe: Callable[Concatenate[Owner, Parameters], Operation[Result]],
) -> Callable[Concatenate[Owner, Parameters], Coroutine[Any, Any, Result]]:
    @functools.wraps(describe)
    async def method(self: Owner, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return await describe(self, *args, **kwargs).wait_async()

    method.__name__ = method.__qualname__ = describe.__name__.lstrip("_")
    return method
