"""All that a node's security settings point to, read from disk and kept current."""

from __future__ import annotations

import asyncio
import hmac
from collections.abc import Callable
from typing import Any

import structlog

from skidway.broker.config import NodeError
from skidway.broker.security.config import SecurityConfig
from skidway.broker.security.tls import Tls
from skidway.broker.security.watched_files import WatchedFiles
from skidway.coordinator.metadata.access import ADMIN, User
from skidway.coordinator.metadata.scram import hash_secret
from skidway.wire.errors import Fault

MEMBER_PREFIX = "member."

_MIN_CLUSTER_SECRET = 32
_REFRESH_SECONDS = 1.0

log = structlog.get_logger()


class Keyring:
    def __init__(self, config: SecurityConfig) -> None:
        """Raises `NodeError` if a file is missing or bad."""
        self.auth = config.auth
        self.tls = Tls(config.tls, config.peer_host) if config.tls else None
        self._members: WatchedFiles[tuple[str, ...]] | None = None
        self._admin: WatchedFiles[User] | None = None
        self._watchers: list[Callable[[], None]] = []
        if config.cluster_secret_file:
            self._members = WatchedFiles({"--cluster-secret-file": config.cluster_secret_file}, _member_tokens)
        if config.admin_secret_file:
            self._admin = WatchedFiles({"--admin-secret-file": config.admin_secret_file}, self._admin_user)

    @property
    def member_tokens(self) -> tuple[str, ...]:
        """Each is accepted, and the first is sent, so that the secret can be changed one node at a time."""
        return self._members.value if self._members else ()

    @property
    def admin(self) -> User | None:
        return self._admin.value if self._admin else None

    def salt_for(self, name: str) -> bytes:
        """For a name that has no stored salt: the same on every node, and not to be told from a random one."""
        return hmac.digest("".join(self.member_tokens[:1]).encode(), b"salt " + name.encode(), "sha256")[:16]

    def on_change(self, watcher: Callable[[], None]) -> None:
        self._watchers.append(watcher)

    async def run(self) -> None:
        candidates: list[WatchedFiles[Any] | None] = [self.tls.files if self.tls else None, self._members, self._admin]
        watched = [files for files in candidates if files is not None]
        if self._members and not self.auth:
            log.warning("this node has the cluster secret but not --auth, so anyone can use the cluster through it")
        while watched:
            await asyncio.sleep(_REFRESH_SECONDS)
            if any(await asyncio.to_thread(lambda: [files.refresh() for files in watched])):
                for watcher in self._watchers:
                    watcher()

    def _admin_user(self, contents: bytes) -> User:
        try:
            return User(ADMIN, hash_secret(contents.decode().strip("\r\n"), self.salt_for(ADMIN)))
        except UnicodeDecodeError:
            raise NodeError("--admin-secret-file is not UTF-8 text: write the secret in it, on one line") from None
        except Fault as fault:
            raise NodeError(f"--admin-secret-file will not do: {fault}") from None


def _member_tokens(contents: bytes) -> tuple[str, ...]:
    secrets = [line.strip() for line in contents.splitlines() if line.strip()]
    if not secrets or min(map(len, secrets)) < _MIN_CLUSTER_SECRET:
        raise NodeError(
            f"--cluster-secret-file needs a line of {_MIN_CLUSTER_SECRET} or more random characters, and no shorter "
            "line: make one with `openssl rand -hex 32`"
        )
    return tuple(MEMBER_PREFIX + hmac.digest(secret, b"skidway member", "sha256").hex() for secret in secrets)
