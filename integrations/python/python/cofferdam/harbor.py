"""An environment for Harbor. Install `cofferdam-sandbox[harbor]`, and name it.

    harbor run --path TASK --env cofferdam.harbor:CofferdamEnvironment --ek policy=debian
"""

from __future__ import annotations

import json
import uuid
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.models.task.config import NetworkMode

from . import Options, Policy
from ._adapters import remarks
from ._container import WORKSPACE, Container, build

__all__ = ["CofferdamEnvironment"]


class CofferdamEnvironment(BaseEnvironment):
    """`policy` says what every task may reach. A task's own list of hosts only narrows that."""

    def __init__(self, *args: Any, policy: str | None = None, audit: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rules: Options = {"policy": policy, "audit": audit, "agent": "harbor", "task": self.session_id}
        self._started: Container | None = None

    @staticmethod
    def type() -> str:
        return "cofferdam"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        if (self.environment_dir / "docker-compose.yaml").exists():
            raise ValueError(f"{self.environment_dir} has a Compose file, which cofferdam does not support")
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)

    @property
    def _container(self) -> Container:
        if self._started is None:
            raise RuntimeError("the environment is not running")
        return self._started

    async def start(self, force_build: bool) -> None:
        image = self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(self.environment_dir, docker_image=image, force_build=force_build):
            image = await build(self.environment_dir / "Dockerfile", self._rules, cache=not force_build)
        options: Options = {**self._rules, "image": image, "env": self._startup_env(), "cpus": self._effective_cpus}
        options["memory"] = self._effective_memory_mb and self._effective_memory_mb << 20
        options["disk"] = self._effective_storage_mb and self._effective_storage_mb << 20
        if self.network_policy.network_mode != NetworkMode.PUBLIC and options["policy"] is not None:
            hosts = json.dumps(self.network_policy.allowed_hosts)
            options["ceiling"] = Policy.from_toml(f'system.root = "allow"\nnetwork.allow = {hosts}')
        self._started = await Container.start(options)
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._started is not None:
            await self._started.sandbox.close()
        self._started = None

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        chosen = self._resolve_user(user)
        output = await self._container.run(
            ["bash", "-c", command],
            user=None if chosen is None else str(chosen),
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            timeout=timeout_sec,
        )
        if output.timed_out:
            raise RuntimeError(f"the command took more than {timeout_sec} seconds")
        return ExecResult(stdout=output.stdout, stderr=output.stderr + remarks(output), return_code=output.shell_status)

    async def _upload(self, source: Path | str, target: str, script: str) -> None:
        """The library writes as the sandbox's own user, so root then takes it from the workspace."""
        staged = f"{WORKSPACE}/{uuid.uuid4()}"
        await self._container.sandbox.copy_in(Path(source).resolve(), staged)
        await self._container.script(f'{script}; rm -rf "$1"', staged, target, user="root")

    async def _download(self, source: str, target: Path | str) -> None:
        staged = f"{WORKSPACE}/{uuid.uuid4()}"
        await self._container.script('cp -RH "$1" "$2"; chown -R sandbox "$2"', source, staged, user="root")
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        await self._container.sandbox.copy_out(staged, target)
        await self._container.script('rm -rf "$1"', staged, user="root")

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._upload(source_path, target_path, 'mkdir -p "${2%/*}/"; cp "$1" "$2"')

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._upload(source_dir, target_dir, 'mkdir -p "$2"; cp -RP "$1/." "$2"')

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._download(source_dir, target_dir)
