import pytest


@pytest.fixture
def topic(admin, name):
    admin.create_topic(name)
    return name


@pytest.fixture
def counts(admin, name):
    """Ready, leased, waiting and dead."""

    def look():
        state = admin.describe_queue(name)
        return state.ready, state.leased, state.waiting, state.dead

    return look
