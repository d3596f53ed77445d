import os
import subprocess
import sys
import time

import pytest

import cofferdam


@pytest.fixture(autouse=True)
def own_state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def sandbox():
    with cofferdam.Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "project"
    directory.mkdir()
    (directory / "a.txt").write_text("old\n")
    return directory


@pytest.fixture
def python():
    """Starts a script in another interpreter."""
    started = []

    def start(script, *arguments):
        command = [sys.executable, "-u", "-c", f"import cofferdam, os, sys\n{script}", *map(str, arguments)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


class Sleeper:
    """A command that can be told from every other process on the host."""

    def __init__(self):
        self.command = ["sleep", f"600.{int.from_bytes(os.urandom(4), 'big')}"]

    def is_running(self):
        for process in filter(str.isdigit, os.listdir("/proc")):
            try:
                with open(f"/proc/{process}/cmdline", "rb") as file:
                    if file.read() == "\0".join([*self.command, ""]).encode():
                        return True
            except OSError:
                continue
        return False

    def wait_until(self, *, running):
        deadline = time.monotonic() + 30
        while self.is_running() != running:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def sleeper():
    return Sleeper()
