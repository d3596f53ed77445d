"""A command that the SDK's shell tool comes back to."""

import asyncio

from agents.sandbox.session.pty_types import PtyExecUpdate, truncate_text_by_tokens

from .. import AsyncProcess, Output
from .._adapters import remarks

MOST_UNREAD = 8 << 20


class InteractiveCommand:
    def __init__(self, process: AsyncProcess, *, has_input: bool) -> None:
        self._process = process
        self._has_input = has_input
        self._unread = bytearray()
        self._omitted = 0
        self._reading = asyncio.ensure_future(self._read_to_the_end())

    @property
    def has_ended(self) -> bool:
        return self._reading.done()

    async def _read_to_the_end(self) -> Output:
        async for chunk in self._process:
            self._unread += chunk.data
            excess = max(0, len(self._unread) - MOST_UNREAD)
            del self._unread[:excess]
            self._omitted += excess
        return await self._process.wait()

    async def write(self, text: str) -> None:
        if not self._has_input:
            # The SDK's tool knows this message, and tells the model to ask for a terminal.
            raise RuntimeError("stdin is not available for this process")
        if not self.has_ended:
            await self._process.write(text)

    async def update(self, id: int, seconds: float, max_output_tokens: int | None) -> PtyExecUpdate:
        """Waits for the end for at most this long, and returns the output since the last update."""
        await asyncio.wait([self._reading], timeout=seconds)
        text = f"[{self._omitted} bytes omitted]\n" if self._omitted else ""
        text += self._unread.decode(errors="replace")
        self._unread.clear()
        self._omitted = 0
        text, token_count = truncate_text_by_tokens(text, max_output_tokens)
        if not self.has_ended:
            return PtyExecUpdate(id, text.encode(), None, token_count)
        output = self._reading.result()
        return PtyExecUpdate(None, (text + remarks(output)).encode(), output.shell_status, token_count)

    def end(self) -> None:
        self._process.kill()
        self._reading.cancel()
