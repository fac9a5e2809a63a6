"""Passes TCP connections on, and delays every byte. Arguments: the seconds, and {port: target port} as JSON."""

import asyncio
import json
import sys
from collections import deque


class End(asyncio.Protocol):
    def __init__(self, delay, other=None, target=None):
        self._delay, self._other, self._target = delay, other, target
        self._delayed = deque()

    def connection_made(self, transport):
        self.transport = transport
        if self._other is None:
            transport.pause_reading()
            self._dialling = asyncio.ensure_future(self._dial())

    async def _dial(self):
        loop = asyncio.get_running_loop()
        try:
            _, self._other = await loop.create_connection(lambda: End(self._delay, self), "127.0.0.1", self._target)
        except OSError:
            return self.transport.abort()
        self.transport.resume_reading()

    def data_received(self, data):
        self._delayed.append(data)
        asyncio.get_running_loop().call_later(self._delay, self._pass_on)

    def _pass_on(self):
        self._other.transport.write(self._delayed.popleft())

    def connection_lost(self, error):
        if self._other is not None:
            self._other.transport.close()


async def main(delay, routes):
    loop = asyncio.get_running_loop()
    for port, target in routes.items():
        await loop.create_server(lambda target=target: End(delay, target=target), "127.0.0.1", int(port))
    await asyncio.sleep(600)


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]), json.loads(sys.argv[2])))
