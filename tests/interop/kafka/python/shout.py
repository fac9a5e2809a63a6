"""shout.py BROKERS NAME kafka|confluent: a FastStream service that copies NAME to NAME-out in capitals."""

import asyncio
import sys
from importlib import import_module

from faststream import FastStream

brokers, name, client = sys.argv[1:]
broker = import_module(f"faststream.{client}").KafkaBroker(brokers.split(","))


@broker.subscriber(name, group_id=name, auto_offset_reset="earliest")
@broker.publisher(f"{name}-out")
async def shout(text: str) -> str:
    return text.upper()


asyncio.run(FastStream(broker).run())
