import pytest

from tests.interop.deploy.tools import DEPLOY, output


@pytest.fixture(scope="module")
def rendered():
    return output("kubectl", "kustomize", DEPLOY / "kubernetes")
