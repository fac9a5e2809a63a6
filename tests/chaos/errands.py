"""What a fault does as a client and the command line cannot. `Servers.errand` runs it on the clients' host."""

import sys
import time
import urllib.error
import urllib.request

from skidway.client import Producer
from tests.integration.kafka.wire import Wire


def write_old_records(address, topic, count):
    month_ago_ms = round((time.time() - 30 * 86_400) * 1000)
    with Producer(address) as producer:
        for delivery in [producer.send(topic, b"old", timestamp_ms=month_ago_ms) for _ in range(int(count))]:
            delivery.result()


def delete_records(kafka_address, topic, before):
    """Gives Kafka's error code."""
    asked = [{"name": topic, "partitions": [{"partition_index": 0, "offset": int(before)}]}]
    with Wire(kafka_address) as wire:
        return wire.call("DeleteRecords", 1, topics=asked, timeout_ms=20_000).topics[0].partitions[0].error_code


def get(url):
    """Gives the status and the body."""
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return f"{reply.status} {reply.read().decode()}"


if __name__ == "__main__":
    print({errand.__name__: errand for errand in (write_old_records, delete_records, get)}[sys.argv[1]](*sys.argv[2:]))
