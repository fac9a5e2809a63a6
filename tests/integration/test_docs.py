"""The examples in the README and the docs run as written, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from skidway.broker.testing import Cluster
from tests.integration.broker.serving import clean_environment

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("deploy/*.md"))]
# The first is run by `make test-interop`, which installs grpcurl. The second's examples are test commands and a test.
RUN_ELSEWHERE = {"grpc.md", "simulation.md"}


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.name not in RUN_ELSEWHERE], ids=lambda p: p.name
)
@pytest.mark.slow
def test_the_examples_run_in_order(page, tmp_path):
    with Cluster(tmp_path / "cluster") as cluster:
        first = cluster.nodes[1]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        for number, (language, code) in enumerate(examples(page)):
            directory = tmp_path / f"example-{number}"
            directory.mkdir()
            script = directory / ("test_example.py" if language == "python" else "example.sh")
            script.write_text(
                code.replace("127.0.0.1:7400", first.address).replace("127.0.0.1:9092", first.kafka_address)
            )
            if language == "sh":
                command = ["bash", "-e", "-o", "pipefail", script]
            else:
                command = [sys.executable, *(["-m", "pytest"] if "def test_" in code else []), script]
            environment = clean_environment(SKIDWAY_BOOTSTRAP=first.address, PATH=path)
            done = subprocess.run(
                command, cwd=directory, env=environment, input="", capture_output=True, text=True, timeout=120
            )
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), target


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
