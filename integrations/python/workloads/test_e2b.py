"""The calls of E2B's two SDKs, as their users make them."""

import asyncio
import base64
import datetime
import io
import os
import time

import e2b
import httpx
import pytest
from e2b import (
    AsyncSandbox,
    CommandExitException,
    PtySize,
    SandboxException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)
from e2b_code_interpreter import Sandbox
from websockets.sync.client import connect

pytestmark = pytest.mark.usefixtures("server")


@pytest.fixture
def sandbox(server):
    with Sandbox.create(envs={"OWN": "own"}) as sandbox:
        yield sandbox


def eventually(check):
    deadline = time.monotonic() + 30
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_program_installs_a_package_draws_a_chart_and_reads_it_back(sandbox):
    assert sandbox.run_code("import matplotlib").error.name == "ModuleNotFoundError"
    sandbox.commands.run("pip install --no-compile matplotlib", timeout=300)
    drawn = sandbox.run_code("import matplotlib.pyplot as plt\nplt.plot([1, 3, 2])\nplt.savefig('/home/user/chart.png')")
    assert drawn.error is None
    assert base64.b64decode(drawn.results[0].png).startswith(b"\x89PNG")
    assert sandbox.files.read("chart.png", format="bytes").startswith(b"\x89PNG")


def test_a_command_has_its_outputs_status_variables_directory_and_user(sandbox):
    lines = []
    ran = sandbox.commands.run("echo $OWN $MORE $PWD ~; echo é >&2; cat", envs={"MORE": "more"}, on_stdout=lines.append)
    assert (ran.stdout, ran.stderr, "".join(lines)) == ("own more /home/user /home/user\n", "é\n", ran.stdout)
    assert sandbox.commands.run("id -u; pwd", user="root", cwd="/etc").stdout == "0\n/etc\n"
    assert len(sandbox.commands.run("yes | head -c 20000000").stdout) == 20_000_000
    with pytest.raises(CommandExitException) as failed:
        sandbox.commands.run("getent hosts unlisted.test || exit 7")
    assert failed.value.exit_code == 7 and "unlisted.test" in failed.value.error
    with pytest.raises(SandboxException, match="absent"):
        sandbox.commands.run("true", cwd="absent")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 60", timeout=0.5)
    eventually(lambda: sandbox.commands.list() == [])


def test_a_command_in_the_background_outlives_its_client(sandbox):
    first = sandbox.commands.run("tr a-z A-Z", background=True, stdin=True)
    first.disconnect()
    assert [(process.pid, process.args[-1]) for process in sandbox.commands.list()] == [(first.pid, "tr a-z A-Z")]
    second = Sandbox.connect(sandbox.sandbox_id).commands.connect(first.pid)
    second.send_stdin("a")
    sandbox.commands.stream_input(first.pid, ["b", b"c"])
    second.close_stdin()
    assert second.wait().stdout == "ABC"

    sleeping = sandbox.commands.run("sleep 60", background=True)
    assert sleeping.kill()
    with pytest.raises(CommandExitException):
        sleeping.wait()
    assert not sleeping.kill()


def test_a_terminal_is_resized_and_typed_into(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=10, cols=20))
    sandbox.pty.resize(terminal.pid, PtySize(rows=33, cols=44))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    shown = []
    terminal.wait(on_pty=shown.append)
    assert b"33 44" in b"".join(shown)


def test_git_works_through_commands(serve):
    with e2b.Sandbox.create(**serve().key()) as sandbox:
        sandbox.git.init("/home/user/project")
        sandbox.files.write("project/a", "a")
        sandbox.git.add("/home/user/project")
        sandbox.git.commit("/home/user/project", "first", author_name="test", author_email="test@example.test")
        assert sandbox.git.status("/home/user/project").is_clean


@pytest.mark.parametrize(("user", "top"), [(None, "/home/user"), ("root", "/opt")])
def test_files_are_written_read_listed_moved_and_removed(sandbox, user, top):
    files = sandbox.files
    large = os.urandom(5 << 20)
    assert files.write(f"{top}/d/é b", "text", user=user).path == f"{top}/d/é b"
    files.write_files([{"path": f"{top}/d/e/{name}", "data": name} for name in "xy"], user=user)
    files.write(f"{top}/large", io.BytesIO(large), user=user)
    files.write(f"{top}/packed", large + bytes(20 << 20), gzip=True, user=user)
    assert files.read(f"{top}/d/é b", user=user) == "text"
    assert b"".join(files.read(f"{top}/large", format="stream", user=user)) == large
    assert files.read(f"{top}/packed", format="bytes", user=user) == large + bytes(20 << 20)
    assert [(entry.name, entry.type.value) for entry in files.list(f"{top}/d", user=user)] == [("e", "dir"), ("é b", "file")]
    assert len(files.list(f"{top}/d", depth=2, user=user)) == 4

    assert files.make_dir(f"{top}/new", user=user) and not files.make_dir(f"{top}/new", user=user)
    assert files.rename(f"{top}/d/e/x", "/tmp/moved/x", user=user).size == 1
    info = files.get_info("/tmp/moved/x", user=user)
    assert info.permissions == "-rw-r--r--" and abs(info.modified_time.timestamp() - time.time()) < 600
    files.remove(f"{top}/d", user=user)
    assert not files.exists(f"{top}/d", user=user)
    with pytest.raises(e2b.FileNotFoundException):
        files.read(f"{top}/d", user=user)
    with pytest.raises(SandboxException, match="irectory"):
        files.write(f"{top}/new", "text", user=user)


def test_a_signed_url_is_for_one_file_one_direction_and_a_while(sandbox):
    assert httpx.post(sandbox.upload_url("a"), files={"file": ("other", b"sent")}).status_code == 200
    url = sandbox.download_url("a", use_signature_expiration=60)
    assert httpx.get(url).content == b"sent" and not sandbox.files.exists("other")
    assert httpx.get(url.replace("path=a", "path=b")).status_code == 401
    assert httpx.post(url, content=b"more").status_code == 401
    assert httpx.get(sandbox.download_url("a", use_signature_expiration=-5)).status_code == 401


def test_a_watcher_reports_what_has_changed(sandbox):
    sandbox.commands.run("mkdir -p d/e; touch d/old d/mode")
    watcher = sandbox.files.watch_dir("d", recursive=True)
    sandbox.commands.run("echo a > d/e/new; rm d/old; chmod +x d/mode")
    events = [(event.name, event.type.value) for event in watcher.get_new_events()]
    assert events == [("e/new", "create"), ("e/new", "write"), ("mode", "chmod"), ("old", "remove")]
    assert watcher.get_new_events() == []
    watcher.stop()


async def test_the_asynchronous_sdk_streams_output_and_events():
    async with await AsyncSandbox.create() as sandbox:
        seen = asyncio.Queue()
        watcher = await sandbox.files.watch_dir(".", on_event=lambda event: seen.put_nowait(event.name))
        command = await sandbox.commands.run("echo early; read; touch late", background=True, stdin=True, on_stdout=seen.put_nowait)
        assert await asyncio.wait_for(seen.get(), 30) == "early\n"
        await command.send_stdin("\n")
        assert await asyncio.wait_for(seen.get(), 30) == "late"
        await watcher.stop()


def test_cells_keep_their_variables_and_stream_their_lines(sandbox):
    cell = sandbox.run_code("import os, sys\nx = 6\nprint('out')\nprint('err', file=sys.stderr)\n!echo $OWN $CELL\nx * 7", envs={"CELL": "cell"})
    assert (cell.text, "".join(cell.logs.stdout), cell.logs.stderr, cell.execution_count) == ("42", "out\nown cell\n", ["err\n"], 1)
    assert sandbox.run_code("os.getenv('CELL', x)").text == "6"
    assert sandbox.run_code("1 / 0").error.name == "ZeroDivisionError"
    waiting = "print('ready')\nwhile not os.path.exists('go'): pass"
    assert sandbox.run_code(waiting, on_stdout=lambda _: sandbox.files.write("go", ""), timeout=30).error is None
    with pytest.raises(TimeoutException):
        sandbox.run_code("while True: pass", timeout=0.5)
    assert sandbox.run_code("x").text == "6"
    assert "Python has ended" in sandbox.run_code("os._exit(3)").error.value


def test_each_context_has_its_own_variables_and_directory(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert sandbox.run_code("import os; x = os.getcwd(); x", context=context).text == "'/tmp'"
    assert sandbox.run_code("x").error.name == "NameError"
    assert context.id in [listed.id for listed in sandbox.list_code_contexts()]
    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)


ECHO = """
import base64, hashlib, http.server
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = 'HTTP/1.1'
    def do_GET(self):
        if key := self.headers['Sec-WebSocket-Key']:
            accept = base64.b64encode(hashlib.sha1(key.encode() + b'258EAFA5-E914-47DA-95CA-C5AB0DC85B11').digest())
            self.wfile.write(b'HTTP/1.1 101 Go\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\nSec-WebSocket-Accept: %s\\r\\n\\r\\n\\x81\\x02hi' % accept)
        else:
            self.wfile.write(f'HTTP/1.0 200 OK\\r\\n\\r\\n{self.path} {self.headers}'.encode())
        self.close_connection = True
http.server.HTTPServer(('127.0.0.1', 8000), Handler).serve_forever()
"""


def test_a_port_needs_the_token_which_the_sandbox_never_sees(sandbox, server):
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    host = {"Host": sandbox.get_host(8000)}
    assert host["Host"] == f"8000-{sandbox.sandbox_id}.localhost:{httpx.URL(server.url).port}"
    assert "port is not open" in httpx.get(server.url, headers=host | token).text
    sandbox.files.write("echo.py", ECHO)
    sandbox.commands.run("python3 echo.py", background=True)
    eventually(lambda: httpx.get(server.url, headers=host | token).status_code == 200)

    routed = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    for address in (host, routed):
        seen = httpx.get(f"{server.url}/a?b", headers=address | token | {"X-Own": "passed"}).text
        assert seen.startswith("/a?b ") and "passed" in seen and sandbox.traffic_access_token not in seen
        assert httpx.get(server.url, headers=address).status_code == 401
    with connect(server.url.replace("http", "ws"), additional_headers=routed | token) as socket:
        assert socket.recv(30) == "hi"


def test_sandboxes_are_listed_by_metadata_state_and_page():
    began = datetime.datetime.now().astimezone()
    made = [Sandbox.create(metadata={"a &=%": "é &=%"}) for _ in range(3)]
    made[0].pause()
    pages = Sandbox.list(SandboxQuery(metadata={"a &=%": "é &=%"}, started_after=began), limit=2)
    assert [info.sandbox_id for info in pages.next_items() + pages.next_items()] == [one.sandbox_id for one in reversed(made)]
    assert not pages.has_next
    paused = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED])).next_items()
    assert [info.sandbox_id for info in paused] == [made[0].sandbox_id]
    assert made[1].get_metrics()[0].mem_total == made[1].get_info().memory_mb << 20
    assert [one.kill() for one in made + made[:1]] == [True, True, True, False]
    assert not made[1].is_running()
    with pytest.raises(e2b.SandboxNotRunningException):
        made[1].commands.run("true")


def test_a_time_out_kills_or_pauses_and_can_be_moved():
    killed = Sandbox.create(timeout=1)
    extended = Sandbox.create(timeout=2)
    extended.set_timeout(60)
    paused = Sandbox.create(timeout=60, lifecycle={"on_timeout": "pause", "auto_resume": True})
    paused.files.write("a", "kept")
    paused.set_timeout(2)
    eventually(lambda: paused.get_info().state == SandboxState.PAUSED)
    assert (killed.is_running(), extended.is_running(), paused.is_running()) == (False, True, False)
    assert paused.files.read("a") == "kept"
    assert (killed.kill(), extended.kill(), paused.kill()) == (False, True, True)


def test_a_pause_a_snapshot_and_a_fork_keep_every_file_and_no_process(sandbox):
    sandbox.commands.run("echo 1 > .env; echo 2 > /tmp/b; git=.git; mkdir $git; echo 3 > $git/c; ln -s /etc/hostname /tmp/link; sudo sh -c 'echo 4 > /opt/d'")
    sleeping = sandbox.commands.run("sleep 60", background=True)
    snapshot = sandbox.create_snapshot("ready")
    copies = [*sandbox.fork(count=2), Sandbox.create(snapshot.snapshot_id), Sandbox.create("ready")]
    assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
    for copy in [sandbox.connect(), *copies]:
        assert copy.commands.run("cat .env /tmp/b .git/c /opt/d /tmp/link; echo $OWN; rm .env").stdout == "1\n2\n3\n4\ncofferdam\nown\n"
    with pytest.raises(e2b.NotFoundException, match="none outlives a pause"):
        sandbox.commands.connect(sleeping.pid)
    assert [listed.names for listed in sandbox.list_snapshots().next_items()] == [["ready"]]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id) and not Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert all(copy.kill() for copy in copies)


@pytest.mark.parametrize(
    "call",
    [
        lambda sandbox: sandbox.pause(mode="full"),
        lambda sandbox: sandbox.create_snapshot(mode="full"),
        lambda sandbox: sandbox.set_paused_retention(3600),
        lambda sandbox: sandbox.run_code("1", language="r"),
        lambda sandbox: sandbox.update_network({"deny_out": ["192.0.2.1"]}),
        lambda _: Sandbox.create(network={"allow_public_traffic": True}),
        lambda _: Sandbox.create(volume_mounts={"/data": "data"}),
        lambda _: Sandbox.create("base", mcp={"time": {}}),
        lambda _: e2b.Volume.create("data"),
        lambda _: e2b.Secret.create("name", "value"),
        lambda _: e2b.Template.build(e2b.Template().from_base_image(), "name"),
    ],
)
def test_what_is_not_supported_is_refused(sandbox, call):
    with pytest.raises(Exception, match="cofferdam does not support"):
        call(sandbox)
    assert sandbox.is_running()
