"""An agent of the OpenAI Agents SDK whose work on a directory is saved. A script stands in for the model."""

import tempfile
from pathlib import Path

from agents import RunConfig, Runner
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.testing import ScriptedModel, assistant_message, function_call

from cofferdam import WorkStore
from cofferdam.openai_agents import CofferdamClient

call = function_call("exec_command", {"cmd": "echo $((6 * 7)) | tee answer.txt"}, call_id="1")
model = ScriptedModel([[call], [assistant_message("Done.")]])
agent: SandboxAgent[None] = SandboxAgent(name="calculator", model=model, capabilities=[Shell()])

with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as saved:
    client = CofferdamClient(workspace=project, save_work=saved)
    config = RunConfig(sandbox=SandboxRunConfig(client=client), tracing_disabled=True)
    Runner.run_sync(agent, "Multiply 6 by 7.", run_config=config)

    store = WorkStore(saved)
    store.changes(store.list()[0].id).apply()
    print(Path(project, "answer.txt").read_text(), end="")
