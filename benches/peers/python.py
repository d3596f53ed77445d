"""Times one contender for each line of input, which names it. `python.rs` has them take turns."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import cofferdam
import sandlock
from jupyter_client.manager import start_new_kernel

WORKSPACE = sys.argv[1]
CELL = "total = sum(range(100))\ntotal + 1"

live = cofferdam.Sandbox(workspace=WORKSPACE)
interpreter = live.interpreter()
kernel, client = start_new_kernel()


def command() -> bool:
    return live.run(["true"]).ok


def bare_command() -> bool:
    return subprocess.run(["true"], capture_output=True, check=False, env={"PATH": "/usr/bin"}).returncode == 0


def start() -> bool:
    with cofferdam.Sandbox(workspace=WORKSPACE) as sandbox:
        return sandbox.run(["true"]).ok


def sandlock_start() -> bool:
    """It has copy-on-write and limits like ours."""
    sandbox = sandlock.Sandbox(
        fs_readable=["/usr", "/lib", "/lib64", "/bin", "/etc", "/proc"],
        fs_writable=["/dev/null", "/tmp", WORKSPACE],
        workdir=WORKSPACE,
        max_memory="4G",
        max_processes=100,
    )
    return bool(sandbox.run(["/usr/bin/true"]).success)


def on_all_processors(one: Callable[[], bool]) -> bool:
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return all(threads.map(lambda _: one(), range(100)))


def crowd() -> bool:
    return on_all_processors(start)


def sandlock_crowd() -> bool:
    return on_all_processors(sandlock_start)


def cell() -> bool:
    return interpreter.run(CELL).value == "4951"


def jupyter_cell() -> bool:
    messages: list[dict[str, object]] = []
    client.execute_interactive(CELL, output_hook=messages.append)
    return "4951" in str(messages)


CONTENDERS: list[Callable[[], bool]] = [command, bare_command, start, sandlock_start, crowd, sandlock_crowd, cell, jupyter_cell]
BY_NAME = {contender.__name__: contender for contender in CONTENDERS}

for line in sys.stdin:
    contender = BY_NAME[line.strip()]
    began = time.perf_counter()
    has_worked = contender()
    took = time.perf_counter() - began
    print(took if has_worked else "failed", flush=True)
kernel.shutdown_kernel(now=True)
