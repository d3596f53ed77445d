"""A sandbox client for the OpenAI Agents SDK. Install `cofferdam-sandbox[openai-agents]`.

    config = RunConfig(sandbox=SandboxRunConfig(client=CofferdamClient(workspace=".", policy="coding")))
"""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING

from agents.sandbox import Manifest
from agents.sandbox.session import SandboxSession, SandboxSessionState
from agents.sandbox.session.sandbox_client import BaseSandboxClient
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from .._options import Options, check_names
from ._session import CofferdamSession, CofferdamSessionState

if TYPE_CHECKING:
    from collections.abc import Sequence

    from typing_extensions import Unpack

__all__ = ["CofferdamClient", "CofferdamSessionState"]


class CofferdamClient(BaseSandboxClient[None]):
    """Gives each session a sandbox with these `Options`.

    The SDK closes a session when its run ends. So the work on a host directory is saved by default, for
    `cofferdam apply` and for a later session to resume. Other workspaces resume from the SDK's snapshot.
    """

    backend_id = "cofferdam"
    supports_default_options = True

    def __init__(self, *, exposed_ports: Sequence[int] = (), **options: Unpack[Options]) -> None:
        check_names(options)
        self._exposed_ports = tuple(exposed_ports)
        self._options = options

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        session_id = uuid.uuid4()
        state = CofferdamSessionState(
            session_id=session_id,
            manifest=self._validate_manifest_for_create(manifest or Manifest()),
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            exposed_ports=self._exposed_ports,
        )
        return await self.resume(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, CofferdamSessionState):
            raise TypeError(f"this state belongs to the {state.type} client")
        state.assert_path_grants_rebound()
        if any(grant.host_path is not None for grant in state.manifest.extra_path_grants):
            raise ValueError("a manifest cannot grant host paths here; give them to the client as readable")
        return self._wrap_session(CofferdamSession(state, self._options))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        await session._inner.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, CofferdamSessionState)
