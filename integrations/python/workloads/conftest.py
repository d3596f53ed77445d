import functools
import http.server
import os
import re
import subprocess
import threading
from pathlib import Path

import pytest

TOOLS = Path(os.environ["COFFERDAM_TOOLS"])
KEYS = {"first": "made-up-key-of-the-first", "second": "made-up-key-of-the-second"}


def cofferdam(*arguments, **options):
    ran = subprocess.run(["cofferdam", *map(str, arguments)], capture_output=True, text=True, check=False, **options)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(HOME=str(home), HARBOR_TELEMETRY="off")
    yield home
    # With subordinate ids, only cofferdam can remove all of its images.
    for line in cofferdam("image", "ls").splitlines()[1:]:
        cofferdam("image", "rm", line.split()[0])


class Packages(http.server.SimpleHTTPRequestHandler):
    """Debian's packages and the wheels that scripts/tools has fetched."""

    def do_GET(self):
        if not self.path.startswith("/simple/"):
            return super().do_GET()
        project = self.path.split("/")[2].replace("-", "_")
        wheels = [wheel.name for wheel in (TOOLS / "wheels").iterdir() if wheel.name.lower().startswith(f"{project}-")]
        page = "".join(f'<a href="/wheels/{name}">{name}</a>' for name in wheels).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(page))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def packages(home):
    shown = home / "packages"
    shown.mkdir()
    for name in ("repository", "wheels"):
        (shown / name).symlink_to(TOOLS / name)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Packages, directory=shown))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


@pytest.fixture(scope="session")
def policy(home, packages):
    path = home / "policy.toml"
    path.write_text(f"""
        extends = ["debian", "pypi"]
        packages.debian.index = "{packages}/repository"
        packages.pypi.index = "{packages}/simple"
    """)
    return path


@pytest.fixture(scope="session")
def image(home, packages, policy):
    cofferdam("image", "import", TOOLS / "debian-small.tar", "debian-small")
    (home / "context").mkdir()
    (home / "context/Dockerfile").write_text(f"""
FROM debian-small
ENV PIP_BREAK_SYSTEM_PACKAGES=1
COPY <<END /etc/apt/sources.list
deb [trusted=yes] {packages}/repository /
END
RUN apt-get update && apt-get install -y --no-install-recommends adduser procps python3-pip
""")
    cofferdam("image", "build", "--policy", policy, home / "context", "with-python")
    return "with-python"


class Server:
    def __init__(self, directory, *options):
        self.directory = directory
        self.options = options
        self.log = directory / "audit.jsonl"
        (directory / "keys").write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        self.start()

    def start(self):
        own = ["--listen", "127.0.0.1:0", "--api-key-file", "keys", "--state", "state", "--audit", self.log]
        command = ["cofferdam", "serve", *own, *self.options]
        self.process = subprocess.Popen(command, cwd=self.directory, stderr=subprocess.PIPE, text=True)
        said = ""
        while not (found := re.search(r"serving at (\S+);", said)):
            line = self.process.stderr.readline()
            assert line, said
            said += line
        self.url = found[1]

    def key(self, name="first"):
        return {"api_key": KEYS[name], "api_url": self.url, "sandbox_url": self.url}

    def stop(self):
        self.process.terminate()
        said = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == 0, said


@pytest.fixture
def serve(tmp_path):
    """Starts a server of the test's own."""
    started = []

    def start(*options):
        started.append(Server(tmp_path, *options))
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture(scope="session")
def server(tmp_path_factory, image, policy):
    """The server that the SDKs reach with nothing but their three variables."""
    server = Server(tmp_path_factory.mktemp("server"), "--image", image, "--policy", policy, "--root")
    os.environ.update(E2B_API_URL=server.url, E2B_SANDBOX_URL=server.url, E2B_API_KEY=KEYS["first"])
    yield server
    server.stop()
