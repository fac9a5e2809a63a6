"""Kafka's command-line tools, called one after another in a JVM that stays up. A new JVM takes seconds."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.interop.kafka.apache import java

_CLASSES = {
    "kafka-acls": "AclCommand",
    "kafka-broker-api-versions": "BrokerApiVersionsCommand",
    "kafka-cluster": "ClusterTool",
    "kafka-configs": "ConfigCommand",
    "kafka-consumer-groups": "consumer.group.ConsumerGroupCommand",
    "kafka-delete-records": "DeleteRecordsCommand",
    "kafka-dump-log": "DumpLogSegments",
    "kafka-features": "FeatureCommand",
    "kafka-get-offsets": "GetOffsetShell",
    "kafka-groups": "GroupsCommand",
    "kafka-leader-election": "LeaderElectionCommand",
    "kafka-log-dirs": "LogDirsCommand",
    "kafka-reassign-partitions": "reassign.ReassignPartitionsCommand",
    "kafka-topics": "TopicCommand",
}


@contextmanager
def kafka_tools():
    """Yields a function that runs a tool, and returns its stdout or, if it `fails` as expected, all that it printed."""

    def run(tool, *arguments, fails=False):
        print(
            json.dumps([f"org.apache.kafka.tools.{_CLASSES[tool]}", *map(str, arguments)]), file=jvm.stdin, flush=True
        )
        status, out, err = json.loads(jvm.stdout.readline())
        assert bool(status) == fails, f"{tool} exited with status {status}:\n{out[-3000:]}{err[-3000:]}"
        return out + err if fails else out

    command = java(Path(__file__).parent / "java" / "Tools.java")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as jvm:
        try:
            yield run
        finally:
            jvm.kill()
