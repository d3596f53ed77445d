"""Each operation is written once. This makes its blocking method and its asyncio method."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from . import _native

Owner = TypeVar("Owner")
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def wait_for(call: _native.Call) -> Any:
    """Makes a call, and blocks until it returns."""
    if not threading.current_thread().daemon:
        return call.wait()
    # While Python exits, it ends a daemon thread that asks for the GIL by unwinding its stack. That crashes
    # in the wheel's native code, which has an unwinder of its own. So such a thread waits outside that code.
    descriptor = call.start()
    try:
        os.read(descriptor, 1)
    except BaseException:
        call.cancel()
        raise
    return call.result()


class Operation(Generic[Result]):
    """A native call that has not been made yet, and how to convert what it returns."""

    __slots__ = ("_call", "_convert")

    def __init__(self, call: _native.Call, convert: Callable[[Any], Result]) -> None:
        self._call = call
        self._convert = convert

    def wait(self) -> Result:
        return self._convert(wait_for(self._call))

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
        return self._convert(self._call.result())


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
