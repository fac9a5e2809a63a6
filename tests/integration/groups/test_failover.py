from contextlib import closing

import pytest

from tests.integration.groups.stubs import Member, Stubs, Subscriber


@pytest.mark.parametrize("blow", ["kill", "pause"])
def test_members_and_commits_carry_on_when_the_coordinator_is_lost(skidway_cluster, name, blow):
    nodes = skidway_cluster.nodes
    with closing(Stubs(nodes[1].address)) as stubs:
        stubs.create(name, 2)
        stubs.commit(name, name, {0: 0})
        coordinator = stubs.describe(name).group.coordinator

    with closing(Stubs(nodes[coordinator % 3 + 1].address)) as stubs:
        member = Member(stubs, name, name, session_timeout_ms=60_000)
        member.beat()
        subscriber = Subscriber(stubs, name, name, session_timeout_ms=60_000)
        subscriber.expect("assigned")
        member.beat()
        member.beat()
        subscriber.expect("assigned")
        before = member.reply.member_epoch
        member.commit({0: 41})

        getattr(nodes[coordinator], blow)()
        assert stubs.commits(name) == {0: 41}
        assert (member.beat(), member.reply.member_epoch) == ([0], before)
        member.commit({0: 42})
        stubs.produce(name, 1, [b"after"])
        assert subscriber.expect("delivery").records[0].value == b"after"
        assert subscriber.stop() == []
        assert stubs.commits(name) == {0: 42, 1: 1}
        assert stubs.describe(name).group.coordinator != coordinator
        nodes[coordinator].kill()


def test_members_and_commits_outlast_a_crash_of_the_only_broker(skidway_broker, name):
    with closing(Stubs(skidway_broker.address)) as stubs:
        stubs.create(name)
        member = Member(stubs, name, name)
        member.beat()
        member.commit({0: 7})
    skidway_broker.kill()
    skidway_broker.start()
    with closing(Stubs(skidway_broker.address)) as member.stubs:
        before = member.reply.member_epoch
        member.beat()
        assert (member.reply.member_epoch, member.reply.assignment[0].committed_offset) == (before, 7)
