"""`skidway bench` against a real broker. No test here judges a speed."""

import json

import pytest

from skidway.client import Admin
from skidway.client.cli import bench
from skidway.client.cli.app import build_app, run


def skidway_bench(address, *words):
    return run(build_app(), ["bench", "--bootstrap", address, "--duration", "50ms", "--size", "20KiB", *words])


def topics(address):
    with Admin(address) as admin:
        return admin.list_topics()


def test_it_reads_back_all_that_it_wrote_and_leaves_no_topic(skidway_broker, capsys):
    assert skidway_bench(skidway_broker.address, "--json", "--rate", "100") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["read"]["records"] == report["send"]["records"] + report["send_many"]["records"] > 0
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["max"] < 100_000
    assert skidway_bench(skidway_broker.address, "--rate", "100") == 0
    assert "send_many" in capsys.readouterr().out
    assert topics(skidway_broker.address) == []


def test_it_gives_no_figures_if_other_records_come_back(skidway_broker, capsys, monkeypatch):
    honest = bench._Run._next_values
    monkeypatch.setattr(bench._Run, "_next_values", lambda *given: [b"other", *honest(*given)[1:]])
    assert skidway_bench(skidway_broker.address) == 1
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "what was read is not what was written" in printed.err
    assert topics(skidway_broker.address) == []


@pytest.mark.parametrize("words", ["--rate 0", "--size 4", "--duration 0", "--config cleanup.policy=compact"])
def test_bad_options_are_refused_before_connecting(words, capsys, monkeypatch):
    monkeypatch.setattr(bench.Connection, "admin", lambda self: pytest.fail("it connected"))
    assert run(build_app(), ["bench", *words.split()]) == 2
    assert words.split()[-1].partition("=")[0] in capsys.readouterr().err
