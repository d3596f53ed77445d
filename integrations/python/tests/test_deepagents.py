"""LangChain's own suite for sandboxes."""

import pytest
from deepagents.backends import LocalShellBackend
from langchain_tests.integration_tests import SandboxIntegrationTests

from cofferdam.deepagents import CofferdamSandbox

# The suite is older than the framework's protocol. No backend can follow both, and the last test shows
# that the framework's own does not either.
RELATIVE = "the suite expects relative paths from glob, and the protocol gives absolute ones"
OUTDATED = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "the suite expects directories from glob, and the protocol matches only files",
    "test_write_existing_file_fails": "the suite expects write to refuse an existing file, and the protocol overwrites it",
}


class TestSandbox(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        backend = CofferdamSandbox()
        yield backend
        backend.sandbox.close()

    @pytest.fixture(autouse=True)
    def expect_outdated_cases_to_fail(self, request):
        if request.node.name in OUTDATED:
            request.applymarker(pytest.mark.xfail(reason=OUTDATED[request.node.name], raises=AssertionError, strict=True))


@pytest.mark.parametrize("case", [*OUTDATED, "test_write_new_file"])
def test_the_frameworks_own_backend_fails_the_same_cases(case, tmp_path):
    backend = LocalShellBackend(root_dir=tmp_path, virtual_mode=False, env={"PATH": "/usr/bin:/bin"})
    run = getattr(TestSandbox(), case)
    if case in OUTDATED:
        with pytest.raises(AssertionError):
            run(backend, str(tmp_path))
    else:
        run(backend, str(tmp_path))


def test_a_time_out_says_so():
    backend = CofferdamSandbox()
    with backend.sandbox:
        response = backend.execute("echo early >&2; sleep 60", timeout=1)
    assert (response.exit_code, response.output) == (124, "early\n[the sandbox's time limit was reached]\n")
