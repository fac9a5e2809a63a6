import asyncio
from functools import partial

import pytest

from tests.unit.storage.rig import Rig


@pytest.fixture(scope="module")
def new_rig():
    loop = asyncio.new_event_loop()
    yield partial(Rig, loop)
    loop.run_until_complete(loop.shutdown_default_executor())
    loop.close()


@pytest.fixture
def rig(new_rig):
    return new_rig()
