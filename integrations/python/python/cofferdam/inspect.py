"""A sandbox for Inspect. Install `cofferdam-sandbox[inspect]`, and name it.

    inspect eval task.py --sandbox cofferdam
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, Field

from . import Options
from ._adapters import remarks
from ._container import Container, UsersNotApartError, build

__all__ = ["CofferdamConfig", "CofferdamEnvironment"]

NOT_EXECUTABLE = re.compile(r"(sudo: )?cannot run .*: it is not an executable file\n")


class CofferdamConfig(BaseModel, frozen=True, extra="forbid"):
    """With neither an image nor a Dockerfile, a sandbox has this machine's programs."""

    image: str | None = None
    dockerfile: str | None = None
    policy: str | None = Field(default_factory=lambda: os.environ.get("COFFERDAM_POLICY"))
    audit: str | None = Field(default_factory=lambda: os.environ.get("COFFERDAM_AUDIT"))
    cpus: float | None = None
    memory: str | None = None


def config_of(given: SandboxEnvironmentConfigType | None) -> CofferdamConfig:
    if isinstance(given, CofferdamConfig):
        return given
    if given is None or (isinstance(given, str) and "Dockerfile" in Path(given).name):
        return CofferdamConfig(dockerfile=given)
    raise ValueError(f"cofferdam takes a Dockerfile or a CofferdamConfig, and no Compose file: {given}")


@sandboxenv(name="cofferdam")
class CofferdamEnvironment(SandboxEnvironment):
    """One sample's sandbox."""

    def __init__(self, container: Container) -> None:
        super().__init__()
        self.container = container

    @classmethod
    def config_files(cls) -> list[str]:
        # A task that has a Compose file must be refused, and not run without its services.
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return CofferdamConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        given = config_of(config)
        rules: Options = {"policy": given.policy, "audit": given.audit, "agent": "inspect", "task": task_name}
        image = await build(Path(given.dockerfile), rules) if given.dockerfile else given.image
        return {"default": cls(await Container.start({**rules, "image": image, "cpus": given.cpus, "memory": given.memory}))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).container.sandbox.close()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            output = await self.container.run(cmd, user=user, cwd=cwd, env=env, input=input, timeout=timeout, capture_limit=most)
        except UsersNotApartError as error:
            raise SandboxUserUnsupportedError(str(error)) from None
        if output.timed_out:
            raise SandboxTimeoutError(f"the command took more than {timeout} seconds", output.stdout, reason="command")
        if not output.ok and NOT_EXECUTABLE.fullmatch(output.stderr):
            raise PermissionError(output.stderr.strip())
        return ExecResult(output.ok, output.shell_status, output.stdout, output.stderr + remarks(output))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        await self.container.script('mkdir -p "${1%/*}/"; cat > "$1"', file, user=user, input=contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        content = await self.container.script(f'head -c {most + 1} "$1"', file, user=user, most=most + 1)
        if len(content) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content
