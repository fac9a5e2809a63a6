"""What each family of Admin's methods needs from the rest."""

from __future__ import annotations

from google.protobuf.message import Message

from skidway.client._connection.link import Reply


class Calls:
    async def _call(self, request: Message, reply: type[Reply], *, writes: bool = False) -> Reply:
        raise NotImplementedError
