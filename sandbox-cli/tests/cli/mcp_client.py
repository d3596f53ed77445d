"""Drives `cofferdam mcp` with the official client. The first argument names a scenario."""

import os
import sys
from contextlib import asynccontextmanager

import anyio
from mcp import ClientSession, StdioServerParameters, types
from mcp.client.stdio import stdio_client


@asynccontextmanager
async def connect(*command, **callbacks):
    server = StdioServerParameters(command="cofferdam", args=list(command), env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams, **callbacks) as session:
        await session.initialize()
        yield session


async def run(session, command, **options):
    result = await session.call_tool("run_command", {"command": command}, **options)
    return result.content[0].text


async def work():
    async with connect("mcp") as session:
        tools = {tool.name: tool for tool in (await session.list_tools()).tools}
        assert tools["run_command"].inputSchema["required"] == ["command"]
        assert tools["read_file"].annotations.readOnlyHint and not tools["edit_file"].annotations.readOnlyHint
        assert (await session.call_tool("read_file", {"path": 1})).isError
        assert not (await session.call_tool("write_file", {"path": "new", "content": "kept\n"})).isError
        await session.call_tool("start_process", {"command": "sleep 600"})
        assert await run(session, "cat new") == "kept\n[exit code 0]"


async def picture():
    async with connect("mcp") as session:
        code = "class Picture:\n    def _repr_png_(self): return b'picture'"
        await session.call_tool("run_python", {"code": code})
        text, image = (await session.call_tool("run_python", {"code": "print(1); Picture()"})).content
        assert text.text.startswith("1\n") and (image.mimeType, image.data) == ("image/png", "cGljdHVyZQ==")


async def cancel():
    async with connect("mcp") as session, anyio.create_task_group() as tasks:
        progressed = anyio.Event()

        async def on_progress(*_):
            progressed.set()

        request = session._request_id
        tasks.start_soon(lambda: run(session, "echo $$ > /tmp/pid; sleep 600", progress_callback=on_progress))
        await progressed.wait()
        assert "exit code 0" in await run(session, "until test -s /tmp/pid; do sleep .1; done; kill -0 $(cat /tmp/pid)")
        notice = types.CancelledNotification(params=types.CancelledNotificationParams(requestId=request))
        await session.send_notification(types.ClientNotification(notice))
        assert "exit code 0" in await run(session, "while kill -0 $(cat /tmp/pid); do sleep .1; done")
        tasks.cancel_scope.cancel()


async def approve():
    answers = [
        types.ElicitResult(action="decline"),
        types.ElicitResult(action="accept", content={}),
        types.ElicitResult(action="accept", content={"allow": "no"}),
        types.ElicitResult(action="accept", content={"allow": "once"}),
        types.ElicitResult(action="accept", content={"allow": "always in this sandbox"}),
    ]

    async def on_question(_, question):
        assert "uname -s" in question.message and "rule: uname" in question.message
        return answers.pop(0)

    command = ["mcp", "--policy", "../ask.toml", "--audit", "../log"]
    async with connect(*command, elicitation_callback=on_question) as session:
        replies = [await run(session, "uname -s") for _ in range(6)]
        assert ["refused it" in reply for reply in replies] == [True] * 3 + [False] * 3, replies
        assert replies[3:] == ["Linux\n[exit code 0]"] * 3 and not answers
    async with connect(*command) as session:
        assert "does not support elicitation" in await run(session, "uname -s")


async def named():
    async def on_question(*_):
        return types.ElicitResult(action="accept", content={"allow": "once"})

    async with connect("mcp", "dev", elicitation_callback=on_question) as session:
        assert await run(session, "echo kept > new; uname") == "Linux\n[exit code 0]"


async def wrap():
    home = ["--read", sys.prefix, "--patch", "../wrapped.patch"]
    async with connect("run", *home, "--", sys.executable, "server.py") as session:
        assert not (await session.call_tool("touch", {"path": "made"})).isError
        assert (await session.call_tool("touch", {"path": os.environ["TMPDIR"] + "/outside"})).isError
        await session.call_tool("touch", {"path": os.path.abspath("../outside")})


async def main():
    with anyio.fail_after(120):
        await globals()[sys.argv[1]]()


anyio.run(main)
