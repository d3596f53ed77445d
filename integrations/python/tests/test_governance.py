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
