"""Approvers and audit sinks in Python. Each runs on a thread that reads a native queue."""

from __future__ import annotations

import asyncio
import inspect
import json
import logging
import threading
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

from . import _native
from ._calls import Operation, nothing, wait_for

logger = logging.getLogger("cofferdam")


@dataclass(frozen=True)
class ApprovalRequest:
    """What an approver is asked. `action` and `facts` are safe to print, and `details` is the exact action."""

    action: str
    rule: str
    reason: str | None
    agent: str
    task: str
    sandbox: str
    facts: dict[str, str]
    details: dict[str, Any]


@dataclass(frozen=True)
class Approval:
    """An approver's answer. An approver may also just return `True` or `False`."""

    scope: Literal["once", "sandbox"] | None
    by: str
    comment: str | None = None

    @classmethod
    def once(cls, by: str) -> Approval:
        return cls("once", by)

    @classmethod
    def for_sandbox(cls, by: str) -> Approval:
        """Allows this exact action for as long as the sandbox lives."""
        return cls("sandbox", by)

    @classmethod
    def refused(cls, by: str, comment: str | None = None) -> Approval:
        """The agent gets to read the comment."""
        return cls(None, by, comment)


Approver = Callable[[ApprovalRequest], Approval | bool | Awaitable[Approval | bool]]
Sink = Callable[[dict[str, Any]], object]


def parse_request(text: str) -> ApprovalRequest:
    question = json.loads(text)
    request = question["request"]
    return ApprovalRequest(
        action=question["text"],
        rule=request["decision"]["rule"],
        reason=request["decision"]["reason"],
        facts=dict(question["facts"]),
        details=request["action"],
        **request["identity"],
    )


def encode_approval(answer: object) -> str:
    # Only `True` itself is a yes, so that a reply such as "no" cannot approve by being truthy.
    if isinstance(answer, bool):
        answer = Approval("once" if answer else None, "python")
    if not isinstance(answer, Approval):
        raise TypeError(f"an approver must return a bool or an Approval, not {type(answer).__name__}")
    return json.dumps(asdict(answer))


async def until_withdrawn(pending: Awaitable[object], question: _native.Question) -> object:
    """Awaits a callback's result, and cancels that if nobody waits for it any more."""
    answer = asyncio.ensure_future(pending)
    withdrawn = asyncio.ensure_future(Operation(question.closed(), nothing).wait_async())
    withdrawn.add_done_callback(lambda _: answer.cancel())
    try:
        return await answer
    finally:
        withdrawn.cancel()


class Callback:
    """Calls a function for each question. A coroutine runs on the loop that created the sandbox, if it can."""

    def __init__(
        self,
        function: Callable[[Any], object],
        parse: Callable[[str], object],
        encode: Callable[[object], str],
        *,
        is_concurrent: bool,
    ) -> None:
        self.inbox = _native.Inbox()
        self._function = function
        self._parse = parse
        self._encode = encode
        self._is_concurrent = is_concurrent
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        threading.Thread(target=self._serve, name="cofferdam callback", daemon=True).start()

    def _serve(self) -> None:
        while question := wait_for(self.inbox.next()):
            if self._is_concurrent:
                threading.Thread(target=self._answer, args=(question,), daemon=True).start()
            else:
                self._answer(question)

    def _answer(self, question: _native.Question) -> None:
        try:
            result = self._function(self._parse(question.json))
            if inspect.isawaitable(result):
                result = self._run_coroutine(result, question)
            question.answer(self._encode(result))
        except BaseException as error:
            logger.debug("a callback has failed", exc_info=True)
            question.fail(repr(error))

    def _run_coroutine(self, pending: Awaitable[object], question: _native.Question) -> object:
        guarded = until_withdrawn(pending, question)
        if self._loop and self._loop.is_running():
            return asyncio.run_coroutine_threadsafe(guarded, self._loop).result()
        return asyncio.run(guarded)


def approver_callback(approver: Approver) -> Callback:
    # One person's long thought must not hold up another question.
    return Callback(approver, parse_request, encode_approval, is_concurrent=True)


def sink_callback(sink: Sink) -> Callback:
    return Callback(sink, json.loads, lambda _: "", is_concurrent=False)
