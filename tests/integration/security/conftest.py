import uuid
from contextlib import closing

import pytest

from skidway.broker.testing import Cluster
from tests.integration.security.support import SECRET, Stubs, basic


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Three secured brokers that these tests share. At the end, no secret may be in their logs or their data."""
    directory = tmp_path_factory.mktemp("security")
    with Cluster(directory, secure=True) as running:
        yield running
    secrets = [SECRET, *(path.read_text().strip() for path in running.credentials_dir.glob("*.secret"))]
    secrets += [basic("admin", secret).removeprefix("Basic ") for secret in secrets]
    written = [path for node in directory.glob("node-*") for path in (node, *node.rglob("*")) if path.is_file()]
    assert len(written) > 6
    for path in written:
        contents = path.read_bytes()
        assert not [secret for secret in secrets if secret.encode() in contents], path
    assert not [line for node in running.nodes.values() for line in node.log().splitlines() if '"exception"' in line]


@pytest.fixture(scope="package")
def stubs(cluster):
    with closing(Stubs(cluster)) as connected:
        yield connected


@pytest.fixture
def name():
    """For a test's topics and groups."""
    return f"n{uuid.uuid4().hex[:8]}"
