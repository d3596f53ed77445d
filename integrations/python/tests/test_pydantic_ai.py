"""Pydantic AI's own suite for backends."""

import pytest
from pydantic_ai.workspaces import WorkspaceRef
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

import cofferdam
from cofferdam.pydantic_ai import CofferdamBackend


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestBackend(WorkspaceBackendSuite):
    @pytest.fixture
    async def fresh_backend(self):
        made = []

        def make():
            made.append(CofferdamBackend())
            return made[-1]

        yield make
        for backend in made:
            await backend.destroy()

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: CofferdamBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return CofferdamBackend.destroy


async def test_the_ref_of_a_named_sandbox_needs_nothing_of_this_process(project):
    cofferdam.named.create("dev", workspace=project)
    try:
        backend = CofferdamBackend(ref=WorkspaceRef(provider="cofferdam", id="named:dev"))
        assert (await backend.run(["cat", "a.txt"])).stdout == "old\n"
    finally:
        cofferdam.named.remove("dev")


async def test_a_denied_program_is_a_result_that_says_why():
    backend = CofferdamBackend(policy=cofferdam.Policy.from_toml("commands.deny = ['uname']"))
    result = await backend.run(["uname"])
    assert result.exit_code == 126 and "uname" in result.stderr
    await backend.destroy()
