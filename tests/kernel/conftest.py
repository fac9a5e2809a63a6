import pytest

from skidway.wire.kernel import COMPILED


@pytest.fixture(autouse=True)
def _compiled():
    assert COMPILED, "these tests need the compiled build: run `make test-compiled` or `make fuzz`"
