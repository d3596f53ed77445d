"""Threads, signals, cancellation, fork and exit."""

import asyncio
import json
import signal
import threading

import pytest

import cofferdam


def test_other_threads_run_while_a_call_waits(sandbox):
    waiter = threading.Thread(target=sandbox.run, args=["touch waiting; until test -e go; do sleep 0.02; done"])
    waiter.start()
    sandbox.run("until test -e waiting; do sleep 0.02; done; touch go", timeout=30, check=True)
    waiter.join(30)
    assert not waiter.is_alive()


def test_ctrl_c_ends_the_command_and_keeps_the_sandbox(python, sleeper):
    script = """
import time
sandbox = cofferdam.Sandbox()
try:
    sandbox.run(sys.argv[1:])
except KeyboardInterrupt:
    print(sandbox.run("echo alive").stdout, end="")
    time.sleep(600)
"""
    process = python(f"import signal; signal.signal(2, signal.default_int_handler){script}", *sleeper.command)
    sleeper.wait_until(running=True)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "alive\n"
    sleeper.wait_until(running=False)


async def test_cancelling_a_task_ends_the_command_or_interrupts_the_cell(sleeper):
    async with cofferdam.AsyncSandbox() as sandbox:
        python = sandbox.interpreter()
        for call in (sandbox.run(sleeper.command), python.run(f"import subprocess; x = 1; subprocess.run({sleeper.command})")):
            task = asyncio.ensure_future(call)
            await asyncio.to_thread(sleeper.wait_until, running=True)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(sleeper.wait_until, running=False)
        assert (await python.run("x")).value == "1"
        outputs = await asyncio.gather(*(sandbox.run(f"echo {number}") for number in range(20)))
        assert [int(output.stdout) for output in outputs] == list(range(20))


def test_use_after_fork_is_an_error_and_harms_nothing(python):
    script = """
sandbox = cofferdam.Sandbox()
if os.fork() == 0:
    for call in (lambda: sandbox.run("true"), cofferdam.Sandbox):
        try:
            call()
        except RuntimeError as error:
            print("forked" in str(error))
    del sandbox
    sys.exit()
print(os.wait()[1], sandbox.run("true").ok)
"""
    assert python(script).communicate(timeout=60)[0] == "True\nTrue\n0 True\n"


@pytest.mark.parametrize(
    "waiting",
    [
        "sandbox = cofferdam.Sandbox(audit=lambda record: None)",
        "sandbox = cofferdam.Sandbox(approver=lambda request: True)",
        "threading.Thread(target=lambda: [cofferdam.Sandbox().run('true') for _ in range(1000)], daemon=True).start()",
    ],
    ids=["sink", "approver", "thread"],
)
def test_a_daemon_thread_that_wakes_while_the_interpreter_ends_does_not_crash_it(python, waiting):
    # The module's object is deleted once Python has begun to end every daemon thread that wakes.
    script = f"""
import threading, time, types
class Slow:
    def __del__(self, sleep=time.sleep, write=os.write):
        sleep(0.5)
        write(1, b"deleted")
sys.modules["slow"] = types.ModuleType("slow")
sys.modules["slow"].slow = Slow()
{waiting}
time.sleep(0.2)
"""
    process = python(script)
    assert process.communicate(timeout=60)[0] == "deleted"
    assert process.returncode == 0


@pytest.mark.parametrize("ending", ["sys.exit()", "os._exit(0)", "os.kill(os.getpid(), 9)", "del sandbox; signal.pause()"])
def test_an_interpreter_that_ends_leaves_nothing_running_and_its_work_saved(python, sleeper, project, tmp_path, ending):
    script = f"""
import json, signal
log = open(sys.argv[2], "w")
sandbox = cofferdam.Sandbox(workspace=sys.argv[1], save_work=True, audit=lambda record: print(json.dumps(record), file=log, flush=True))
sandbox.write("a.txt", "new")
sandbox.spawn(sys.argv[3:]).detach()
print(sandbox.id)
{ending}
"""
    process = python(script, project, tmp_path / "log", *sleeper.command)
    id = process.stdout.readline().strip()
    if "pause" not in ending:
        assert process.wait(60) in (0, -9)
    sleeper.wait_until(running=False)
    store = cofferdam.WorkStore()
    for _ in range(600):
        if [work.state for work in store.list()] == ["saved"]:
            break
        threading.Event().wait(0.05)
    assert [change.path for change in store.changes(id)] == ["a.txt"]
    if ending == "sys.exit()":
        assert any("ended_by" in json.loads(line) for line in (tmp_path / "log").read_text().splitlines())
