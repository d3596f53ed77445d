"""Inspect and Harbor, each through its own checks or its own runner."""

import json
import subprocess

import pytest
import pytest_asyncio
from inspect_ai.util._sandbox import self_check

from cofferdam.inspect import CofferdamEnvironment


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def environment(image, tmp_path_factory):
    directory = tmp_path_factory.mktemp("task")
    # Some checks expect a file to be refused, which it never is to root.
    write(directory, {"Dockerfile": f"FROM {image}\nRUN useradd -m agent\nUSER agent\nWORKDIR /home/agent"})
    environments = await CofferdamEnvironment.sample_init("checks", str(directory / "Dockerfile"), {})
    yield environments["default"]
    await CofferdamEnvironment.sample_cleanup("checks", None, environments, False)


@pytest.mark.asyncio(loop_scope="module")
@pytest.mark.parametrize("check", self_check.__all__)
async def test_a_check_of_inspect_passes(environment, check):
    await getattr(self_check, check)(environment)


EVALUATION = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def look():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["sh", "-c", "echo $(whoami) $(cat built given)"])).stdout
        return state
    return solve

@task
def looking():
    samples = [Sample(input="look", target="root built given", files={"given": "given"})]
    return Task(dataset=samples, solver=look(), scorer=match(location="exact"), sandbox="docker")
"""


def test_inspect_runs_a_task_for_docker_with_one_option(image, tmp_path):
    write(tmp_path, {"task.py": EVALUATION, "Dockerfile": f"FROM {image}\nWORKDIR /workspace\nRUN echo built > built"})
    command = "COFFERDAM_AUDIT=audit.jsonl inspect eval task.py --sandbox cofferdam --model mockllm/model --log-format json --display plain"
    ran = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, check=False)
    [log] = [json.loads(path.read_text()) for path in (tmp_path / "logs").glob("*.json")]
    assert log["status"] == "success" and log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 1, ran.stdout + ran.stderr
    assert "whoami" in (tmp_path / "audit.jsonl").read_text()


async def test_a_task_with_a_compose_file_is_refused():
    with pytest.raises(ValueError, match="no Compose file"):
        await CofferdamEnvironment.sample_init("task", "compose.yaml", {})


def test_harbor_rewards_a_solved_task_and_no_other(image, packages, policy, tmp_path):
    reach = f"python3 -c 'import urllib.request as r; r.urlopen(\"{packages}/repository/Packages\")'"
    solutions = {"right": "sort input > output", "wrong": "cp input output", "online": f"{reach} && sort input > output"}
    for name, solution in [*solutions.items(), ("offline", solutions["online"])]:
        task = {
            "instruction.md": "Sort the lines of input into output.",
            "task.toml": f'[environment]\nmemory_mb = 512\nnetwork_mode = "{"no-network" if name == "offline" else "public"}"',
            "environment/Dockerfile": f"FROM {image}\nWORKDIR /app\nCOPY input .",
            "environment/input": "b\na\n",
            "solution/solve.sh": f"#!/bin/bash\n{solution}",
            "tests/test.sh": "#!/bin/bash\n[ \"$(xargs < /app/output)\" = 'a b' ]; echo $((! $?)) > /logs/verifier/reward.txt",
        }
        write(tmp_path / "tasks" / name, task)
    command = f"harbor run --path tasks --agent oracle --env cofferdam.harbor:CofferdamEnvironment --ek policy={policy} --jobs-dir jobs"
    ran = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True, check=False)
    results = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    assert [result["exception_info"] for result in results] == [None] * 4, ran.stdout + ran.stderr
    rewards = {result["task_name"]: result["verifier_result"]["rewards"]["reward"] for result in results}
    assert rewards == {"right": 1, "wrong": 0, "online": 1, "offline": 0}
