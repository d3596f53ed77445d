"""A Deep Agent whose tools run in a sandbox. A script stands in for the model."""

from typing import Any

from deepagents import create_deep_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from cofferdam.deepagents import CofferdamSandbox


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, *_args: Any, **_kwargs: Any) -> "ScriptedModel":
        return self


call = {"id": "1", "name": "execute", "args": {"command": "echo $((6 * 7)) | tee answer.txt"}}
model = ScriptedModel(messages=iter([AIMessage("", tool_calls=[call]), AIMessage("Done.")]))

backend = CofferdamSandbox()
with backend.sandbox as sandbox:
    agent = create_deep_agent(model, backend=backend)
    agent.invoke({"messages": [{"role": "user", "content": "Multiply 6 by 7."}]})
    print(sandbox.read_text("answer.txt"), end="")
