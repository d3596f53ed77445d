"""Policies, and approvers and sinks in Python."""

import asyncio
import json

import pytest

import cofferdam
from cofferdam import Approval, AsyncSandbox, Policy, Sandbox

ASK = Policy.from_toml("commands.ask = ['uname']")


def test_a_denial_is_a_permission_error_or_part_of_the_result(tmp_path):
    (tmp_path / "policy.toml").write_text("commands.deny = ['uname']")
    with Sandbox(policy=tmp_path / "policy.toml") as sandbox:
        with pytest.raises(PermissionError, match="uname") as caught:
            sandbox.run(["uname"])
        assert isinstance(caught.value, cofferdam.DeniedError) and caught.value.rule
        assert "uname" in sandbox.run("uname").denials[0]
        sandbox.replace_policy(Policy.from_toml("") + Policy.from_toml("commands.deny = ['id']"))
        assert sandbox.run("uname").ok and not sandbox.run("id").ok


def test_only_a_clear_yes_approves():
    answers = [True, False, "yes", None, Approval.refused("me", "not now"), ValueError("broken"), Approval.for_sandbox("me")]
    asked = []

    def approver(request):
        asked.append(request)
        answer = answers.pop(0)
        if isinstance(answer, Exception):
            raise answer
        return answer

    with Sandbox(policy=ASK, approver=approver, agent="tester") as sandbox:
        outputs = [sandbox.run("uname") for _ in range(8)]
    assert [output.ok for output in outputs] == [True, False, False, False, False, False, True, True]
    assert "not now" in outputs[4].denials[0] and "broken" in outputs[5].denials[0]
    assert (asked[0].agent, asked[0].sandbox) == ("tester", sandbox.id) and "uname" in asked[0].action


async def test_a_coroutine_approves_on_its_own_loop_and_is_cancelled_with_its_question():
    loop = asyncio.get_running_loop()
    withdrawn = asyncio.Event()

    async def approver(request):
        if "-a" not in request.action:
            return asyncio.get_running_loop() is loop
        try:
            await asyncio.sleep(600)
        finally:
            withdrawn.set()

    async with AsyncSandbox(policy=ASK, approver=approver, approval_timeout=2) as sandbox:
        assert (await sandbox.run("uname")).ok
        assert not (await sandbox.run("uname -a")).ok
        await asyncio.wait_for(withdrawn.wait(), 30)


def test_a_sink_gets_every_record_and_its_failure_refuses_the_action(tmp_path):
    records = []

    def sink(record):
        if "forbidden" in record.get("command", ""):
            raise OSError("the log is full")
        records.append(record)

    with Sandbox(audit=sink) as sandbox:
        with pytest.raises(cofferdam.AuditError, match="the log is full"):
            sandbox.run("touch forbidden")
        assert sandbox.list() == []
    assert (records[0]["result"], records[-1]["ended_by"]) == ("started", "destroyed")

    with Sandbox(audit=tmp_path / "log") as sandbox:
        sandbox.run("true")
    assert "command" in [json.loads(line)["event"] for line in (tmp_path / "log").read_text().splitlines()]


def test_an_exception_saves_the_work_and_a_clean_exit_does_not(project):
    with cofferdam.Sandbox(workspace=project) as sandbox:
        sandbox.write("dropped", "a")
        assert sandbox.id not in cofferdam.WorkStore()
    with pytest.raises(KeyError) as raised, cofferdam.Sandbox(workspace=project) as sandbox:
        id = sandbox.id
        sandbox.write("rescued", "a")
        raise KeyError
    assert id in raised.value.__notes__[0]
    assert [work.id for work in cofferdam.WorkStore().list() if work.directory == project] == [id]
    cofferdam.WorkStore().changes(id).apply()
    assert (project / "rescued").exists()


def test_saved_work_is_applied_under_the_rules_that_it_was_made_under(project):
    policy = cofferdam.Policy.from_toml("apply.deny = ['denied']\napply.ask = ['asked']")
    with cofferdam.Sandbox(workspace=project, policy=policy, save_work=True) as sandbox:
        id = sandbox.id
        sandbox.run("touch denied asked", check=True)
    changes = cofferdam.WorkStore().changes(id)
    for paths, person in [(["denied"], "a person"), (["asked"], None)]:
        with pytest.raises(cofferdam.DeniedError):
            changes.apply(paths=paths, approved_by=person)
    changes.apply(paths=["asked"], approved_by="a person")
    assert (project / "asked").exists() and not (project / "denied").exists()


def test_a_log_that_the_sandbox_could_write_is_refused(project):
    with pytest.raises(ValueError, match="could write"):
        cofferdam.Sandbox(workspace=project, mode="rw", audit=project / "log")


def test_output_with_a_gap_does_not_pass_a_check():
    with cofferdam.Sandbox() as sandbox, pytest.raises(cofferdam.LimitError):
        sandbox.run("head -c 9000000 /dev/zero", check=True)
