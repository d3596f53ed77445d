"""Measures a server through E2B's SDK. Each line of input names a measure and the server's URL."""

import asyncio
import sys
import time

from e2b import AsyncSandbox, Sandbox
from e2b.connection_config import ApiParams

CLIENTS = 200
SECONDS = 60
held: list[Sandbox] = []


def at(url: str) -> ApiParams:
    return {"api_key": "made-up-key-of-the-benchmark", "api_url": url, "sandbox_url": url}


def once(url: str) -> float:
    began = time.perf_counter()
    with Sandbox.create(**at(url)) as sandbox:
        sandbox.commands.run("true")
    return time.perf_counter() - began


async def client(url: str, end: float) -> int:
    rounds = 0
    while time.monotonic() < end:
        async with await AsyncSandbox.create(**at(url)) as sandbox:
            await sandbox.files.write("word", sandbox.sandbox_id)
            assert (await sandbox.commands.run("cat word")).stdout == sandbox.sandbox_id
        rounds += 1
    return rounds


def crowd(url: str) -> float:
    """Returns how many sandboxes were used. Any error ends the program."""

    async def all_clients() -> list[int]:
        return await asyncio.gather(*(client(url, time.monotonic() + SECONDS) for _ in range(CLIENTS)))

    return sum(asyncio.run(all_clients()))


def hold(url: str) -> float:
    for _ in range(CLIENTS):
        held.append(Sandbox.create(**at(url)))
        held[-1].commands.run("true")
    return len(held)


for line in sys.stdin:
    measure, url = line.split()
    print({"once": once, "crowd": crowd, "hold": hold}[measure](url), flush=True)
for sandbox in held:
    sandbox.kill()
