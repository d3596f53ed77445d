"""Commands, files and work."""

import errno
import http.server
import os
import subprocess
import threading
import urllib.request
from functools import partial
from pathlib import Path

import pytest

import cofferdam
from cofferdam import AsyncSandbox, Sandbox, named


def test_a_command_returns_its_outputs_and_how_it_ended(sandbox):
    output = sandbox.run("cat; printf '\\377' >&2; echo $A $PWD; exit 3", input="é", env={"A": "1"}, cwd="/tmp")
    assert (output.returncode, output.stdout, output.stderr_bytes, output.ok) == (3, "é1 /tmp\n", b"\xff", False)
    assert sandbox.run(["printf", "%s", Path("$a b")]).stdout == "$a b"
    assert sandbox.run("kill -9 $$").returncode == -9
    assert sandbox.run("sleep 60", timeout=0.1).timed_out
    long = sandbox.run("seq 1000", capture_limit=20)
    assert long.truncated and "bytes omitted" in long.stdout
    with pytest.raises(subprocess.CalledProcessError):
        sandbox.run("false", check=True)
    with pytest.raises(subprocess.TimeoutExpired):
        sandbox.run("sleep 60", timeout=0.1, check=True)


def test_it_is_confined(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("x")
    monkeypatch.setenv("HOST_SECRET", "x")
    script = f"cat {tmp_path}/secret"
    for backend in ("process", "landlock"):
        with Sandbox(backend=backend) as closed, Sandbox(backend=backend, readable=[tmp_path]) as opened:
            assert not closed.run(f"{script} || printenv HOST_SECRET").ok
            assert closed.enforcement["network"] == "kernel"
            assert opened.run(f"ls -d {tmp_path}").ok or backend == "landlock"
    with Sandbox(memory=64 << 20) as small:
        assert small.run("head -c 500M /dev/zero | tail").limit == "memory"


def test_output_streams_while_input_is_written(sandbox, sleeper):
    with sandbox.spawn("read a; echo $a; read b; echo $b >&2", stdin=True) as process:
        process.write("one\n")
        assert process.read() == ("stdout", b"one\n")
        process.write(b"two\n")
        assert (list(process), process.returncode) == ([("stderr", b"two\n")], 0)
    assert sandbox.spawn("stty size", terminal=(5, 7)).wait().stdout == "5 7\r\n"

    detached = sandbox.spawn("read a; echo last; exit 4", stdin=True)
    detached.detach()
    detached.close_stdin()
    assert (detached.wait().returncode, detached.recent_output()) == (4, b"last\n")
    with sandbox.spawn(sleeper.command):
        assert sandbox.usage().processes == 1
    sleeper.wait_until(running=False)


def test_files_raise_pythons_own_errors(sandbox, tmp_path):
    odd = os.fsdecode(b"d/\xff")
    sandbox.write(odd, "a")
    sandbox.append(odd, b"bc")
    sandbox.chmod(odd, 0o600)
    sandbox.run("ln -s d link; ln -s loop loop")
    assert [(entry.path, entry.size, entry.mode) for entry in sandbox.list("d")] == [(f"/workspace/{odd}", 3, 0o600)]
    assert (sandbox.stat("link").type, sandbox.stat("link", follow_symlinks=False).link_target) == ("directory", "d")
    sandbox.mkdir("e/f")
    sandbox.rename(odd, "e/f/g")
    assert (sandbox.read_text("e/f/g"), sandbox.read_range("e/f/g", 1, 1)) == ("abc", b"b")
    assert sandbox.realpath("link/x") == "/workspace/d/x"
    assert sandbox.copy_out("e", tmp_path / "e").files == ["f/g"]
    assert sandbox.copy_in(tmp_path / "e", "again").size == 3
    for call, error in [
        (lambda: sandbox.read("missing"), FileNotFoundError),
        (lambda: sandbox.read("e"), IsADirectoryError),
        (lambda: sandbox.list("e/f/g"), NotADirectoryError),
        (lambda: sandbox.mkdir("e/f/g"), FileExistsError),
        (lambda: sandbox.run(["missing"]), FileNotFoundError),
        (lambda: sandbox.run(["./e/f/g"]), PermissionError),
    ]:
        with pytest.raises(error):
            call()
    with pytest.raises(OSError, match="loop") as caught:
        sandbox.read("loop")
    assert (caught.value.errno, caught.value.filename) == (errno.ELOOP, "/workspace/loop")


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"worksapce": "."}, TypeError, "worksapce"),
        ({"workspace": 1}, TypeError, "workspace"),
        ({"workspace": "/no/such/directory"}, ValueError, "/no/such/directory"),
        ({"hide": "*.key"}, TypeError, "hide"),
        ({"cpus": "two"}, TypeError, "cpus"),
        ({"cpus": float("nan")}, ValueError, "CPU"),
        ({"memory": "lots"}, ValueError, "lots"),
        ({"lifetime": -1}, ValueError, "lifetime"),
        ({"mode": "rw"}, ValueError, "mode"),
        ({"policy": "codng"}, ValueError, "codng"),
        ({"policy": "missing.toml"}, FileNotFoundError, "missing.toml"),
        ({"approver": True}, TypeError, "approver"),
        ({"backend": "docker"}, ValueError, "image"),
        ({"env": {"A=B": ""}}, ValueError, "A=B"),
    ],
)
def test_a_wrong_option_raises_the_usual_error_with_its_cause(options, error, cause):
    with pytest.raises(error, match=cause):
        Sandbox(**options)


def test_a_wrong_argument_leaves_the_sandbox_usable(sandbox):
    for call, error in [
        (lambda: sandbox.run([]), ValueError),
        (lambda: sandbox.run(b"true"), TypeError),
        (lambda: sandbox.run("a\0b"), ValueError),
        (lambda: sandbox.run("true", timeout=float("inf")), ValueError),
        (lambda: sandbox.run("true", env={"A": 1}), TypeError),
        (lambda: sandbox.write("a", 1), TypeError),
        (lambda: sandbox.read(""), ValueError),
        (lambda: sandbox.read_range("a", -1, 1), OverflowError),
        (lambda: sandbox.chmod(".", 0o4755), ValueError),
        (lambda: sandbox.restore("a"), TypeError),
        (lambda: sandbox.changes().apply(), ValueError),
    ]:
        with pytest.raises(error):
            call()
    assert sandbox.run("true").ok
    sandbox.close()
    with pytest.raises(cofferdam.EndedError):
        sandbox.run("true")


def test_changes_are_applied_or_name_their_conflict(project):
    with Sandbox(workspace=project) as sandbox:
        sandbox.run("echo new > a.txt; touch b")
        changes = sandbox.changes()
    assert [(change.path, change.kind) for change in changes] == [("a.txt", "modified"), ("b", "added")]
    assert b"+new" in changes.patch()
    changes.apply(paths=["b"])
    assert (project / "b").exists() and (project / "a.txt").read_text() == "old\n"
    (project / "a.txt").write_text("the user's\n")
    with pytest.raises(cofferdam.ConflictError) as caught:
        changes.apply()
    assert caught.value.paths == [Path("a.txt")]
    assert (project / "a.txt").read_text() == "the user's\n"


def test_saved_work_is_listed_resumed_applied_and_undone(project):
    with Sandbox(workspace=project, save_work=True, task="edit") as sandbox:
        sandbox.write("a.txt", "new\n")
    store = cofferdam.WorkStore()
    assert [(work.id, work.task, work.directory) for work in store.list()] == [(sandbox.id, "edit", project)]
    with Sandbox(workspace=project) as later:
        assert later.resume_work(store.changes(sandbox.id)) == []
        assert later.read("a.txt") == b"new\n"
    store.changes(sandbox.id).apply()
    assert (project / "a.txt").read_text() == "new\n"
    store.undo(sandbox.id)
    assert (project / "a.txt").read_text() == "old\n"
    store.remove(sandbox.id)
    assert sandbox.id not in store


def test_the_users_edits_come_in_only_with_a_sync_and_a_conflict_changes_nothing(project):
    with Sandbox(workspace=project) as sandbox:
        (project / "a.txt").write_text("the user's\n")
        assert sandbox.read("a.txt") == b"old\n"
        assert sandbox.needs_sync()
        assert sandbox.sync().files == ["a.txt"]
        assert sandbox.read("a.txt") == b"the user's\n"
        assert list(sandbox.changes()) == []

        sandbox.write("a.txt", "the sandbox's\n")
        (project / "a.txt").write_text("the user's again\n")
        (project / "b.txt").write_text("new\n")
        with pytest.raises(cofferdam.SyncConflictError) as caught:
            sandbox.sync()
        assert caught.value.paths == [Path("a.txt")]
        assert sandbox.run("cat *").stdout == "the sandbox's\n"


def test_work_goes_to_a_branch_and_leaves_the_checkout_alone(project):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.test"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=project, text=True)

    git("init", "-q")
    git("add", "-A")
    git("commit", "-qm", "first")
    with Sandbox(workspace=project) as sandbox:
        sandbox.write("a.txt", "the sandbox's\n")
        (project / "a.txt").write_text("the user's\n")
        sandbox.changes().apply(branch="agent")
    assert git("show", "agent:a.txt") == "the sandbox's\n"
    assert (project / "a.txt").read_text() == "the user's\n"


def test_a_later_sandbox_goes_on_with_saved_work_whatever_the_user_has_done(project):
    with Sandbox(workspace=project, save_work=True) as first:
        first.write("b.txt", "first\n")
    (project / "a.txt").write_text("the user's\n")
    store = cofferdam.WorkStore()
    with Sandbox(workspace=store.workspace(first.id), save_work=True) as second:
        assert second.run("cat a.txt b.txt; touch c.txt").stdout == "old\nfirst\n"
        assert second.work_id == first.id
    assert [change.path for change in store.changes(first.id)] == ["b.txt", "c.txt"]


def test_a_directory_past_the_copy_limit_is_refused(project):
    (project / "data").write_bytes(os.urandom(2 << 20))
    with pytest.raises(cofferdam.LimitError, match="data"):
        Sandbox(workspace=project, copy_limit="1MiB")
    with Sandbox(workspace=project, copy_limit="3MiB") as sandbox:
        assert sandbox.stat("data").size == 2 << 20


def test_forks_and_snapshots(sandbox, tmp_path):
    sandbox.write("a", "1")
    snapshot = sandbox.snapshot()
    snapshot.save(tmp_path / "saved")
    with sandbox.fork() as fork:
        sandbox.write("a", "2")
        assert fork.read("a") == b"1"
    sandbox.restore(snapshot)
    with Sandbox(workspace=cofferdam.Snapshot.open(tmp_path / "saved")) as other:
        assert sandbox.read("a") == other.read("a") == b"1"


def test_a_port_is_forwarded(sandbox):
    sandbox.write("index.html", "hello")
    with sandbox.spawn("python3 -u -m http.server --bind 127.0.0.1 8123") as server:
        server.read()
        forwarded = sandbox.forward_port(8123)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"http://127.0.0.1:{forwarded.port}").read() == b"hello"
        forwarded.close()


def test_an_image_is_loaded_used_and_committed():
    archive = Path(os.environ["COFFERDAM_TOOLS"], "debian-small.tar")
    if not archive.exists() and "CI" not in os.environ:
        pytest.skip("only root's scripts/test makes the image")
    images = cofferdam.ImageStore()
    images.load(archive, "base")
    with Sandbox(image="base", policy=cofferdam.Policy.from_toml("system.root = 'allow'")) as sandbox:
        sandbox.run("echo 1 > /opt/installed", user="root", check=True)
        committed = images.commit(sandbox, "more")
    with Sandbox(image="more") as sandbox:
        assert sandbox.read("/opt/installed") == b"1\n"
    assert committed.id in [image.id for image in images.list()]
    images.remove("more")
    assert len(images.list()) == 1


def test_steps_are_listed_rewound_reverted_and_forked(project, tmp_path):
    with Sandbox(workspace=project, save_work=tmp_path / "store") as sandbox:
        for script in ("echo 1 > n", "echo 2 > n; exit 3", "touch other"):
            sandbox.run(script)
        second = sandbox.history()[1]
        assert (second.step, second.causes[0].exit, second.files[0].path) == (2, 3, "n")
        assert sandbox.changes_in(2).patch().endswith(b"-1\n+2\n")
        with pytest.raises(cofferdam.ConflictError):
            sandbox.revert(1)
        assert sandbox.revert(2).step.step == 4
        with sandbox.fork(step=2) as fork:
            assert (fork.read("n"), sandbox.read("n")) == (b"2\n", b"1\n")
        assert [change.path for change in sandbox.rewind(1).step.files] == ["other"]
        id = sandbox.id
    store = cofferdam.WorkStore(tmp_path / "store")
    assert len(store.history(id)) == 5 and "Step 5" in store.report(id)
    store.rewind(id, 3)
    store.revert(id, 3)
    assert [change.path for change in store.changes_in(id, 7)] == ["other"]
    assert [change.path for change in store.changes(store.fork(id, 3))] == ["n", "other"]


def test_a_named_sandbox_outlives_its_clients(project, python):
    named.create("dev", workspace=project)
    try:
        assert python("with cofferdam.Sandbox.connect('dev') as sandbox: sandbox.write('a.txt', 'new')").wait() == 0
        named.stop("dev")
        with pytest.raises(FileNotFoundError):
            Sandbox.connect("dev")
        named.start("dev")
        with Sandbox.connect("dev") as sandbox:
            assert sandbox.interpreter().run("open('a.txt').read()").value == "'new'"
        with pytest.raises(cofferdam.SandboxError, match="already"):
            named.create("dev", workspace=project)
    finally:
        named.remove("dev")


def test_a_named_sandbox_is_changed_while_it_runs(project):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=project))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host = f"localhost:{server.server_port}"
    named.create("dev", workspace=project)
    try:
        with Sandbox.connect("dev") as sandbox:
            fetch = f"curl -fs http://{host}/a.txt"
            assert sandbox.run(fetch).returncode != 0
            named.allow("dev", host)
            assert sandbox.run(fetch).returncode == 0
            named.deny("dev", host)
            assert sandbox.run(fetch).returncode != 0
        with pytest.raises(cofferdam.SandboxError, match="unknown"):
            named.revoke("dev", "unknown")
        with pytest.raises(cofferdam.SandboxError, match="port"):
            named.publish("dev", 8000, server.server_port)
    finally:
        named.remove("dev")
        server.shutdown()
        server.server_close()


def test_the_interpreter_and_the_tools():
    packages = Path(os.environ["COFFERDAM_TOOLS"], "plotting")
    with Sandbox(readable=[packages], env={"PYTHONPATH": str(packages)}) as sandbox:
        python = sandbox.interpreter()
        cell = python.run("import pandas; frame = pandas.DataFrame({'a': [1, 2]}); frame.plot(); frame")
        assert (cell.tables[0].rows, cell.images[0].data[:4]) == ([[1], [2]], b"\x89PNG")
        assert python.run("1 / 0").error.name == "ZeroDivisionError"
        tools = sandbox.tools()
        assert "run_python" in [tool["name"] for tool in tools.definitions("strict")]
        assert tools.call("run_command", {"command": "echo 1"}).text == "1\n[exit code 0]"
        assert tools.call("run_command", "{").is_error and "no network" in tools.instructions


async def test_the_asyncio_form_does_the_same(project):
    async with AsyncSandbox(workspace=project) as sandbox:
        events = await sandbox.events()
        await sandbox.write("a.txt", "new\n")
        async with await sandbox.fork() as fork, await fork.spawn("cat a.txt") as process:
            assert [chunk.data async for chunk in process] == [b"new\n"]
        assert (await sandbox.interpreter().run("6 * 7")).value == "42"
        await (await sandbox.changes()).apply()
    assert (project / "a.txt").read_text() == "new\n"
    story = [event["event"] async for event in events]
    assert (story[0], story[-1]) == ("file.write", "sandbox")
    with pytest.raises(RuntimeError, match="await"):
        await AsyncSandbox().run("true")


def test_a_fork_takes_a_home_that_has_a_file_mounted_over_it(project, monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    (home / ".settings").write_text("shown\n")
    with Sandbox(workspace=project, readable=[home / ".settings"]) as sandbox:
        sandbox.run("echo own > ~/note", check=True)
        with sandbox.fork(environment=True) as fork:
            assert fork.run("cat ~/.settings ~/note").stdout == "shown\nown\n"
