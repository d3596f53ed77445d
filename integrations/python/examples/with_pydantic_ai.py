"""A Pydantic AI agent whose tool runs in a sandbox. A script stands in for the model."""

import asyncio

from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from cofferdam.pydantic_ai import CofferdamBackend

call = ToolCallPart("shell", {"command": "echo $((6 * 7)) | tee answer.txt"})
turns = iter([ModelResponse([call]), ModelResponse([TextPart("Done.")])])
agent = Agent(FunctionModel(lambda _messages, _info: next(turns)))


@agent.tool
async def shell(context: RunContext[object], command: str) -> str:
    result = await context.workspace.run(command, shell=True)
    return result.stdout + result.stderr


async def main() -> None:
    backend = CofferdamBackend()
    await agent.run("Multiply 6 by 7.", workspace=backend)
    sandbox = await backend.sandbox()
    print(await sandbox.read_text("answer.txt"), end="")
    await backend.destroy()


asyncio.run(main())
