"""The OpenAI Agents SDK's sessions. Its agent loop runs in the example."""

import io
import json
from pathlib import Path

import pytest
from agents.sandbox import Manifest
from agents.sandbox.entries import File
from agents.sandbox.errors import (
    ExecTimeoutError,
    InvalidManifestPathError,
    WorkspaceReadNotFoundError,
    WorkspaceStartError,
)
from agents.sandbox.snapshot import LocalSnapshotSpec

import cofferdam
from cofferdam.openai_agents import CofferdamClient

SAMPLE = Path(__file__).parents[3] / "tests/it/samples/openai-session-v1.json"


def stored(session):
    return json.dumps(CofferdamClient().serialize_session_state(session.state))


async def resumed(client, state):
    return await client.resume(client.deserialize_session_state(json.loads(state)))


async def test_a_session_has_its_manifest_and_resumes_from_the_snapshot(tmp_path):
    client = CofferdamClient()
    manifest = Manifest(entries={"d/a.txt": File(content=b"first")}, environment={"value": {"A": "1"}})
    async with await client.create(manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)) as session:
        assert (await session.exec("cat d/a.txt; echo $A; ln -s /etc out")).stdout == b"first1\n"
        await session.write(Path("d/a.txt"), io.BytesIO(b"second"))
        with pytest.raises(WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(InvalidManifestPathError):
            await session.read(Path("out/passwd"))
        with pytest.raises(ExecTimeoutError):
            await session.exec("sleep 60", timeout=0.1)
    assert not await session.running()
    async with await resumed(CofferdamClient(), stored(session)) as later:
        assert (await later.read(Path("d/a.txt"))).read() == b"second"


async def test_work_on_a_directory_is_resumed_without_undoing_the_users_edits(project):
    client = CofferdamClient(workspace=project)
    async with await client.create() as session:
        await session.exec("echo work > b.txt")
        before_the_end = stored(session)
    (project / "a.txt").write_text("the user's\n")
    async with await resumed(client, before_the_end) as later:
        assert (await later.exec("cat a.txt b.txt")).stdout == b"the user's\nwork\n"
    assert [change.path for change in cofferdam.WorkStore().changes(later.state.sandbox_id)] == ["b.txt"]

    unsaved = CofferdamClient(workspace=project, save_work=False)
    with pytest.raises(WorkspaceStartError, match="not saved"):
        await (await resumed(unsaved, stored(later))).start()


async def test_a_stored_state_opens_and_work_that_is_gone_is_an_error(project):
    session = await resumed(CofferdamClient(workspace=project), SAMPLE.read_text())
    with pytest.raises(ValueError, match="has no work \"34b5afeea49c8927\""):
        await session.start()


async def test_a_command_runs_on_between_calls_of_the_shell_tool():
    async with await CofferdamClient().create() as session:
        first = await session.pty_exec_start("read a; echo got $a; exit 3", tty=True, yield_time_s=0.25)
        assert first.exit_code is None
        last = await session.pty_write_stdin(session_id=first.process_id, chars="x\n", yield_time_s=30)
        assert b"got x" in last.output and (last.exit_code, last.process_id) == (3, None)
