from pathlib import Path

import pytest

from skidway.broker.commands.settings import from_toml, resolve
from skidway.broker.config import NodeError

VOTERS = "1@a:7400,2@b:7400,3@c:7400"


def test_a_lone_node_needs_no_settings():
    node = resolve({}).node
    assert (node.node_id, node.voters, node.auto_create_topics) == (1, {1: "127.0.0.1:7400"}, False)


def test_commits_are_kept_unless_a_retention_is_given():
    settings = [{}, {"commit-retention": "off"}, from_toml('commit_retention = "7 days"', Path("f"))]
    assert [resolve(values).node.commit_retention for values in settings] == [None, None, 7 * 86400]


def test_a_voter_advertises_its_entry_and_another_node_its_listener():
    assert resolve({"voters": VOTERS, "node-id": "2"}).node.advertise == "b:7400"
    assert resolve({"voters": VOTERS, "node-id": "4", "listen": "[::1]:9"}).node.advertise == "[::1]:9"


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"voters": VOTERS}, "needs --node-id"),
        ({"voters": "1@a:1,2@b:1", "node-id": "1"}, "1, 3 or 5"),
        ({"voters": "a:1", "node-id": "1"}, "ID@HOST:PORT"),
        ({"voters": "1@a:1,1@b:1,2@c:1", "node-id": "1"}, "repeats"),
        ({"voters": "1@0.0.0.0:7400", "node-id": "1"}, "can connect"),
        ({"voters": VOTERS, "node-id": "1", "listen": "127.0.0.1:7401"}, "ports agree"),
        ({"voters": VOTERS, "node-id": "4", "advertise": "a:7400"}, "another node"),
        ({"listen": "7400"}, "HOST:PORT"),
        ({"listen": "a:70000"}, "65535"),
        ({"node-id": "one"}, "whole number"),
        ({"node-id": "-1"}, "from 0"),
        *(({"default-partitions": text}, "from 1 to 1000") for text in ("0", "1001", "-1", "two")),
        ({"auto-create-topics": "maybe"}, "true or false"),
        ({"commit-retention": "10080"}, "no unit"),
        ({"memory-budget": "512"}, "16MiB or more, with its unit"),
        ({"memory-budget": "lots"}, "memory-budget: 'lots' is not a size"),
        ({"commit-retention": "0s"}, "1s or more"),
        ({"commit-retention": "soon"}, "commit-retention: 'soon' is not a duration"),
        ({"log-level": "loud"}, "debug, info"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(values, words):
    with pytest.raises(NodeError, match=words):
        resolve(values)


def test_the_file_takes_names_in_any_style_and_voters_as_a_list():
    text = 'NODE_ID = 2\nvoters = ["1@a:7400", "2@b:7400", "3@c:7400"]\nauto-create-topics = true'
    assert resolve(from_toml(text, Path("f"))) == resolve({"node-id": "2", "voters": VOTERS, "auto-create-topics": "1"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nlisten = a:1", "line 2"),
        ("lisen = 'a:1'", "did you mean listen"),
        ("node-id=1\nnode_id=2", "twice"),
        ("node-id =\u00a02", "no-break space"),
        ("rack = \u201ca\u201d", "left double quotation mark"),
        ("```toml\n", "code fence"),
        ("rack =", "needs quotes"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(text, words):
    with pytest.raises(NodeError, match=words):
        from_toml(text, Path("f"))
