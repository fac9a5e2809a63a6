"""The worker in examples/go. A record's value is how long its job takes, and any other text makes the job fail."""

from tests.integration.groups.stubs import eventually
from tests.integration.queues.stubs import QueueStubs
from tests.interop.programs import ROOT, running


def test_the_go_worker_extends_retries_outlives_its_dispatcher_and_finishes_what_it_has(skidway_cluster):
    nodes = skidway_cluster.nodes
    with QueueStubs(nodes[1].address) as first:
        first.produce("jobs", b"0s", b"nonsense")
        first.create("jobs", attempts=2, backoff_ms=0, lease_ms=3000)
        dispatcher = first.describe("jobs").queue.dispatcher
    through = nodes[dispatcher % 3 + 1].address
    with QueueStubs(through) as stubs, running(ROOT / "examples/go/example", through, "work", "jobs", "jobs") as go:
        (letter,) = eventually(lambda: stubs.read_all("jobs.dead"))
        assert (letter.value, b"invalid duration" in letter.headers[-1].value) == (b"nonsense", True)
        stubs.produce("jobs", b"5s")
        eventually(lambda: len(go.lines) == 4)
        nodes[dispatcher].kill()
        assert eventually(lambda: stubs.describe("jobs").queue).dispatcher != dispatcher
        stubs.produce("jobs", b"1ms", producer_id="once")
        eventually(lambda: len(go.lines) == 5)
        assert go.interrupt() == 0
        assert stubs.counts("jobs") == {}
    assert sorted(go.lines) == [
        '0 0 "0s" attempt 1',
        '0 1 "nonsense" attempt 1',
        '0 1 "nonsense" attempt 2',
        '0 2 "5s" attempt 1',
        '0 3 "1ms" attempt 1',
    ]
