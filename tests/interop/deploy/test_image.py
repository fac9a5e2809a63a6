"""The Dockerfile and the compose file, as far as they can be checked without a container engine."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

from skidway.broker.commands.settings import from_environment, resolve
from tests.integration.broker.serving import clean_environment
from tests.interop.deploy.tools import DEPLOY, needs, output


@needs("docker-compose")
def test_each_broker_of_the_compose_file_has_settings_that_hold_together():
    image = dict(re.findall(r"(SKIDWAY_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))
    services = json.loads(output("docker-compose", "-f", DEPLOY / "compose.yaml", "config", "--format", "json"))[
        "services"
    ]
    assert len(services) == 3
    for name, service in services.items():
        node = resolve(from_environment(image | service["environment"])).node
        published = {port["target"]: f"{port['host_ip']}:{port['published']}" for port in service["ports"]}
        assert (node.advertise, node.kafka_advertise) == (published[7400], published[9092])
        assert node.voters[node.node_id] == f"{name}:7400"
    assert len({service["image"] for service in services.values()}) == 1
    assert sorted(service["pull_policy"] for service in services.values()) == ["build", "never", "never"]
    assert sum("build" in service for service in services.values()) == 1


def test_the_image_is_not_built_unless_the_code_compiles(tmp_path):
    step = re.search(r"^RUN (.*pip install.*)$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)[1]
    step = step.replace("/opt/skidway", shlex.quote(str(tmp_path)))
    step = step.replace(" /source", f" --no-deps {shlex.quote(str(DEPLOY.parent))}")
    path = f"{Path(sys.executable).parent}:{clean_environment()['PATH']}"
    environment = clean_environment(CC="false", PATH=path)
    done = subprocess.run(["sh", "-c", step], capture_output=True, text=True, timeout=170, env=environment)
    assert done.returncode != 0
    assert "compiling failed" in done.stdout + done.stderr
