"""Several hosts on one Linux machine, with a network between them that can be cut.

Each host is a network namespace, and the bridge that joins them lies in one more. The machine's own network is not
touched, and the hosts have no route to anything but each other. Needs root, iproute2 and nftables.

    with Network(["a", "b"]) as network:
        subprocess.run([*network.enter("a"), "ping", "-c1", network.address("b")])
        network.cut([("a", "b")])
"""

import functools
import secrets
import shutil
import subprocess
from contextlib import ExitStack

_SUBNET = "198.18.0"  # Set aside for tests of networks by RFC 2544.


@functools.cache
def why_unavailable():
    """Why this machine cannot make a `Network`, or None if it can."""
    for program, package in [("ip", "iproute2"), ("nft", "nftables")]:
        if shutil.which(program) is None:
            return f"network faults need `{program}`: install {package}"
    try:
        with Network(["trial"]) as network:
            network.cut([("trial", "trial")])
    except RuntimeError as error:
        return f"network faults need root and network namespaces: {error}"
    return None


class Network:
    def __init__(self, hosts):
        self._numbers = {host: number for number, host in enumerate(hosts, 1)}
        self._prefix = f"skidway-{secrets.token_hex(4)}"
        self._removals = ExitStack()

    def __enter__(self):
        with ExitStack() as removals:
            hub = f"{self._prefix}-hub"
            for name in [hub, *map(self._namespace, self._numbers)]:
                _run(["ip", "netns", "add", name])
                removals.callback(_run, ["ip", "netns", "delete", name])
            _ip(hub, "link add hub up type bridge")
            for host, number in self._numbers.items():
                name = self._namespace(host)
                _ip(hub, f"link add port{number} up master hub type veth peer name eth0 netns {name}")
                _ip(name, f"address add {self.address(host)}/24 dev eth0", "link set eth0 up", "link set lo up")
            self._removals = removals.pop_all()
        return self

    def __exit__(self, *exception):
        self._removals.close()

    def address(self, host):
        return f"{_SUBNET}.{self._numbers[host]}"

    def enter(self, host):
        """What to put before a command to run it on that host. The command keeps the process id."""
        return ["ip", "netns", "exec", self._namespace(host)]

    def cut(self, links):
        """Drop, in silence, the packets of each (sender, receiver). This replaces any earlier cut."""
        self._drop(links, "")

    def cut_dialling(self, links):
        """Drop the connections that each sender makes to its receiver's port below 32768, and not those it accepts.

        TCP needs packets both ways, so this, not `cut`, is what lets one host's messages through and not the other's.
        """
        self._drop(links, "tcp dport < 32768")

    def reject_dialling(self, links):
        """As `cut_dialling`, but each packet is answered with a TCP reset, as a firewall that rejects would."""
        self._drop(links, "tcp dport < 32768", "reject with tcp reset")

    def cut_port(self, links, port):
        """Drop, in silence, what each sender sends to one port of its receiver."""
        self._drop(links, f"tcp dport {port}")

    def lose(self, links, percent):
        self._drop(links, f"numgen random mod 100 < {percent}")

    def isolate(self, group, others):
        self.cut(both_ways(group, others))

    def heal(self):
        self.cut([])

    def _drop(self, links, condition, verdict="drop"):
        # At the receiver, because a packet dropped at its sender fails the send, which no real partition does.
        for host in self._numbers:
            rules = "".join(
                f"ip saddr {self.address(sender)} {condition} {verdict}\n"
                for sender, receiver in links
                if receiver == host
            )
            table = f"table ip faults {{\nchain arriving {{\ntype filter hook input priority 0\n{rules}}}\n}}\n"
            _run([*self.enter(host), "nft", "-f", "-"], f"flush ruleset\n{table}")

    def _namespace(self, host):
        return f"{self._prefix}-{self._numbers[host]}"


def both_ways(group, others):
    return [link for a in group for b in others for link in [(a, b), (b, a)]]


def _ip(namespace, *commands):
    _run(["ip", "-netns", namespace, "-batch", "-"], "\n".join(commands) + "\n")


def _run(command, script=""):
    done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
