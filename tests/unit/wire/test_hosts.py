import pytest

from skidway.wire.hosts import dials_this_machine, is_loopback


@pytest.mark.parametrize(
    ("hosts", "safe_to_listen_on", "is_local_to_dial"),
    [
        ("127.0.0.1 127.8.9.1 ::1 [::1] localhost LocalHost", True, True),
        ("0.0.0.0 [::] broker.localhost", False, True),
        ("10.0.0.1 [fd00::1] localhost.example 127.0.0.1.example", False, False),
    ],
)
def test_a_host_that_leads_here_is_not_always_closed_to_others(hosts, safe_to_listen_on, is_local_to_dial):
    assert {(is_loopback(host), dials_this_machine(host)) for host in hosts.split()} == {
        (safe_to_listen_on, is_local_to_dial)
    }
