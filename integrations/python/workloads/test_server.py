"""What keeps the server safe, and what it keeps over a restart."""

import json
import socket
import ssl
import subprocess
import tarfile
from pathlib import Path

import e2b
import httpx
import pytest
from conftest import KEYS
from e2b import CommandExitException, Sandbox, SandboxException


def test_a_key_sees_only_its_own_and_is_named_in_the_log(serve):
    server = serve("--warm", "1")
    own = Sandbox.create(**server.key())
    snapshot = own.create_snapshot("ready")
    other = server.key("second")
    assert Sandbox.list(**other).next_items() == [] and Sandbox.list_snapshots(**other).next_items() == []
    assert not Sandbox.kill(own.sandbox_id, **other) and not Sandbox.delete_snapshot(snapshot.snapshot_id, **other)
    for call in (Sandbox.connect, Sandbox.get_info, Sandbox.pause, Sandbox.fork, Sandbox.create_snapshot):
        with pytest.raises(e2b.SandboxNotFoundException):
            call(own.sandbox_id, **other)
    with pytest.raises(SandboxException, match="no template or snapshot"):
        Sandbox.create(snapshot.snapshot_id, **other)
    with pytest.raises(e2b.AuthenticationException):
        Sandbox.create(**other | {"api_key": "made-up-key-of-nobody"})

    own.commands.run("echo mark-1")
    Sandbox.create(**other).commands.run("echo mark-2")
    records = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert {(mark, record["task_id"]) for record in records for mark in "12" if f"mark-{mark}" in json.dumps(record)} == {("1", "first"), ("2", "second")}
    assert not any(secret in server.log.read_text() for secret in [*KEYS.values(), own.traffic_access_token])


def test_an_id_alone_grants_nothing(serve):
    server = serve()
    own, other = Sandbox.create(**server.key()), Sandbox.create(**server.key())
    for port, path in [("49983", "/files?path=/etc/hostname"), ("49999", "/contexts")]:
        headers = {"E2b-Sandbox-Id": own.sandbox_id, "E2b-Sandbox-Port": port, "X-API-Key": KEYS["first"]}
        for token, status in [("", 401), (other.traffic_access_token, 401), (own.traffic_access_token, 200)]:
            assert httpx.get(server.url + path, headers=headers | {"X-Access-Token": token}).status_code == status


def test_a_client_narrows_the_policy_and_never_widens_it(serve, packages, tmp_path):
    port = httpx.URL(packages).port
    pins = ", ".join(f'"{name}.test" = "127.0.0.1"' for name in "abc")
    (tmp_path / "policy.toml").write_text(f'[network]\nallow = ["a.test:{port}", "b.test:{port}"]\nhosts = {{ {pins} }}')
    server = serve("--policy", "policy.toml", "--memory", "1GiB")

    def reached(sandbox):
        return sandbox.commands.run(f"for name in a b c; do ! curl -sfo /dev/null $name.test:{port} || printf $name; done").stdout

    assert reached(Sandbox.create(**server.key())) == "ab"
    assert reached(Sandbox.create(allow_internet_access=False, **server.key())) == ""
    narrowed = Sandbox.create(network={"allow_out": ["b.test", "c.test"], "deny_out": [e2b.ALL_TRAFFIC]}, memory_mb=256, **server.key())
    narrowed.pause()
    assert [reached(one) for one in (narrowed.connect(), *narrowed.fork())] == ["b", "b"]
    assert narrowed.get_info().memory_mb == 256
    narrowed.update_network({})
    assert reached(narrowed) == "ab"
    with pytest.raises(SandboxException, match="grants at most"):
        Sandbox.create(memory_mb=2048, **server.key())
    narrowed.set_timeout(24 * 3600)
    with pytest.raises(SandboxException, match="more seconds"):
        narrowed.set_timeout(10**6)
    with pytest.raises(SandboxException, match="system.root"):
        narrowed.commands.run("true", user="root")


def test_a_template_is_an_image_here_and_never_a_path_or_a_pull(serve, image, packages, tmp_path, home):
    (tmp_path / "root/fs/bin").mkdir(parents=True)
    (home / ".config/cofferdam").mkdir(parents=True)
    (home / ".config/cofferdam/config.toml").write_text('version = 1\n[env]\nUSERS = "own"')
    server = serve("--template", f"tools={image}")
    (home / ".config/cofferdam/config.toml").unlink()
    for name in (image, "tools"):
        assert Sandbox.create(name, **server.key()).commands.run("echo $PIP_BREAK_SYSTEM_PACKAGES$USERS; ls -A").stdout == "1\n"
    for name in (str(tmp_path / "root/fs"), "root/fs", "../root", f"{packages.removeprefix('http://')}/absent:1"):
        with pytest.raises(SandboxException, match="404: this server has no template"):
            Sandbox.create(name, **server.key())
    with pytest.raises(CommandExitException):
        Sandbox.create(**server.key()).commands.run(f"cat {tmp_path}/keys")


def test_limits_are_refused_and_counted(serve):
    server = serve("--max-sandboxes", "2")
    key = {"X-API-Key": KEYS["first"]}

    def create(body=b'{"templateID": "base"}', **headers):
        return httpx.post(f"{server.url}/v2/sandboxes", content=body, headers=key | headers)

    ids = [create(**{"Idempotency-Key": once}).json()["sandboxID"] for once in "aab"]
    assert ids[0] == ids[1] != ids[2]
    assert create().status_code == 429
    assert Sandbox.kill(ids[0], **server.key())
    assert [create(body).status_code for body in (b"{", b"[" * 10**5, b" " * (5 << 20), b'{"templateID": "base", "timeout": -1}')] == [400, 400, 413, 400]
    assert create().status_code == 201

    assert httpx.get(f"{server.url}/health").status_code == 200
    assert httpx.get(f"{server.url}/metrics").status_code == 401
    page = httpx.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {KEYS['first']}"}).text
    assert 'cofferdam_sandboxes{state="running"} 2\n' in page and "cofferdam_sandbox_starts_total 3\n" in page


def test_a_restart_loses_no_paused_sandbox_and_a_kill_leaves_nothing(serve, tmp_path):
    server = serve()
    paused = Sandbox.create(**server.key())
    pausing = Sandbox.create(lifecycle={"on_timeout": "pause"}, **server.key())
    for sandbox in (paused, pausing, Sandbox.create(**server.key())):
        sandbox.files.write("a", "kept")
    snapshot = paused.create_snapshot()
    paused.pause()
    server.stop()
    server.start()
    server.process.kill()
    server.process.communicate()
    server.start()

    listed = Sandbox.list(**server.key()).next_items()
    assert {info.sandbox_id for info in listed} == {paused.sandbox_id, pausing.sandbox_id}
    again = [Sandbox.connect(info.sandbox_id, **server.key()) for info in listed] + [Sandbox.create(snapshot.snapshot_id, **server.key())]
    assert [sandbox.files.read("a") for sandbox in again] == ["kept"] * 3
    again[0].pause()
    assert all(sandbox.kill() for sandbox in again) and Sandbox.delete_snapshot(snapshot.snapshot_id, **server.key())
    assert [path for path in (tmp_path / "state").rglob("*") if not path.is_dir()] == []


def test_version_1_of_a_paused_sandbox_opens(serve, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "served-v1.tar") as sample:
        sample.extractall(tmp_path / "state", filter="data")
    key = serve().key()
    [info] = Sandbox.list(**key).next_items()
    assert info.metadata == {"kind": "sample"}
    for sandbox in (Sandbox.connect(info.sandbox_id, **key), Sandbox.create("ready", **key)):
        assert sandbox.commands.run("cat a /tmp/b; echo $OWN").stdout == "1\n2\nown\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--api-key-file"),
        (["--api-key-file", "/dev/null"], "it has no key"),
        (["--api-key-file", "keys", "--listen", "0.0.0.0:0"], "--waive-tls"),
        (["--api-key-file", "keys", "--read", "."], "could read keys"),
        (["--api-key-file", "keys", "--workspace", "."], "start empty"),
        (["--api-key-file", "keys", "--home", "shared"], "start empty"),
    ],
)
def test_an_unsafe_server_does_not_start(tmp_path, options, cause):
    (tmp_path / "keys").write_text(KEYS["first"])
    listen = [] if "--listen" in options else ["--listen", "127.0.0.1:0"]
    ran = subprocess.run(["cofferdam", "serve", *listen, *options], cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False)
    assert ran.returncode == 125 and cause in ran.stderr


def test_tls_serves_a_client_that_trusts_it_and_a_stranger_is_cut_off(serve, tmp_path):
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out chain.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    server = serve("--tls-certificate", "chain.pem", "--tls-key", "key.pem")
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60) as silent:
        trusting = ssl.create_default_context(cafile=tmp_path / "chain.pem")
        with httpx.Client(verify=trusting, http2=True) as client:
            answer = client.post(f"{server.url}/v2/sandboxes", json={"templateID": "base"}, headers={"X-API-Key": KEYS["first"]})
        assert (answer.status_code, answer.http_version) == (201, "HTTP/2")
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https", "http") + "/health")
        assert silent.recv(1) == b""
