"""How the benchmark records its runs and judges them."""

import json
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

from tests.bench import chart, report
from tests.bench.results import continued
from tests.bench.session import Scale, Session


def results(**runs):
    runs = {key.replace("_", "/"): value for key, value in runs.items()}
    common = {"hardware": "2 cores", "versions": {}, "settings": {}, "compiled": True, "scale": asdict(Scale())}
    common |= {"direct_port": True, "sources": ["one"]}
    return common | {"runs": runs}


def row(text, label):
    return next(line for line in text.splitlines() if line.startswith(f"| {label}")).strip("| ").split(" | ")[1:]


def launches(*seconds):
    return [{"launch_s": value} for value in seconds]


@pytest.mark.parametrize(
    ("ours", "cells"),
    [
        (launches(1, 90, 2), ["2 s", "8", "", "0.25x", "≤ 0.25x", "met"]),
        (launches(3, 0.1, 3), ["3 s", "8", "", "0.38x", "≤ 0.25x", "**missed**"]),
        ([*launches(1, 1), {"failed": "no"}], ["failed", "8", "", "", "≤ 0.25x", "failed"]),
        ([], ["8", "", "", "≤ 0.25x", "not measured"]),
    ],
)
def test_a_row_is_judged_by_its_medians_unless_a_run_failed(ours, cells):
    text = report.tables(results(launch_1_skidway=ours, launch_1_kafka=launches(7, 8, 9)), with_targets=True)
    assert row(text, "8.")[-len(cells) :] == cells


@pytest.mark.parametrize(
    ("ours", "cells"),
    [
        (launches(3, 0.1, 3), ["3 s", "8", "", "0.38x", "lower"]),
        ([*launches(1, 1), {"failed": "no"}], ["failed", "8", "", "", "lower"]),
        ([], ["not measured", "8", "", "", "lower"]),
    ],
)
def test_the_page_has_figures_and_ratios_but_no_targets(ours, cells, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"{report.BEGIN}\n{report.END}\n")
    report.rewrite(results(launch_1_skidway=ours, launch_1_kafka=launches(7, 8, 9)), page)
    assert row(page.read_text(), "8.") == cells
    written = (page.read_text() + (tmp_path / "page.svg").read_text()).lower()
    assert "target" not in written and "miss" not in written


@pytest.mark.parametrize(
    ("seconds", "colour"), [(4, chart.AHEAD), (7, chart.LEVEL), (9, chart.LEVEL), (16, chart.BEHIND)]
)
def test_a_bar_is_coloured_by_who_is_ahead(seconds, colour):
    drawn = report.chart(results(launch_1_skidway=launches(seconds), launch_1_kafka=launches(8)))
    assert [each for each in (chart.AHEAD, chart.LEVEL, chart.BEHIND) if each in drawn] == [colour]


def test_bulk_writes_are_compared_with_kafkas_faster_way():
    given = results(bulk_3_skidway=[{"per_s": 600}], bulk_3_kafka=[{"per_s": 200}], send_3_kafka=[{"per_s": 400}])
    assert report.judge(given, report.THREE_BROKERS[1]) == (600, 400, 1.5, "**missed**")


def section(text, title):
    return text.partition(f"### {title}\n")[2].partition("###")[0]


def test_each_transport_has_its_own_figures_and_an_absent_one_shows_as_absent():
    def reads(**figures):
        return [{"records": 1e6, "read_per_s": 100, "read_client_cpu_s": 2} | figures]

    direct = reads(batch_per_s=500, batch_client_cpu_s=0.5)
    text = report.tables(results(send_3_skidway=direct, send_3_grpc=reads(read_per_s=150), send_3_kafka=reads()))
    first, second = section(text, "Three brokers"), section(text, "Three brokers, gRPC alone")
    assert row(first, "3. The same") == ["500 records/s", "100", "", "5.00x", "higher"]
    assert row(first, "Client CPU time: `poll_batch`") == ["0.5 µs/record", "2", "", "0.25x", "lower"]
    assert row(second, "3. Reading") == ["150 records/s", "100", "not measured", "1.50x", "higher"]
    assert row(second, "3. The same") == ["not measured", "100", "", "", "higher"]


def test_results_from_before_the_direct_port_do_not_claim_it():
    old = results(launch_1_skidway=launches(1))
    del old["direct_port"], old["sources"]
    assert "direct port" not in report.tables(old) and "direct port" in report.tables(results())


def test_the_published_results_can_be_reported():
    published = json.loads((report.DOCS / "performance.json").read_text())
    assert row(report.tables(published), "1.")[-2].endswith("x")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"versions": {"skidway": "9"}}, "skidway"),
        ({"compiled": False}, "compiled"),
        ({"hardware": "64 cores"}, "hardware"),
        ({"scale": asdict(Scale(seconds=9))}, "seconds"),
    ],
)
def test_runs_under_other_conditions_are_never_added(change, named):
    with pytest.raises(ValueError, match=named):
        continued(results(), results() | change, mix=True)


def test_runs_of_changed_source_are_added_only_on_request_and_the_report_says_so():
    old, new = results(launch_1_skidway=launches(1)), results() | {"sources": ["two"]}
    assert continued(old, results(), mix=False) == old
    with pytest.raises(ValueError, match="source has changed"):
        continued(old, new, mix=False)
    assert "2 revisions" in report.tables(continued(old, new, mix=True))


def test_only_the_results_in_the_page_are_rewritten(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"before\n{report.BEGIN}\nstale\n{report.END}\nafter\n")
    report.rewrite(results(launch_1_skidway=launches(1), launch_1_kafka=launches(8)), page)
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text and "2 cores" in text
    assert "8.00x" in ElementTree.parse(tmp_path / "page.svg").getroot().itertext()
    assert report.BEGIN in (report.DOCS / "performance.md").read_text()


def test_a_failure_is_saved_the_run_goes_on_and_resuming_takes_only_what_is_missing(tmp_path):
    path, calls = tmp_path / "results.json", []

    def measure(name):
        calls.append(name)
        if len(calls) == 1:
            raise RuntimeError("broken")
        return {"figure": len(calls)}

    def run(so_far, resume):
        session = Session(path, so_far, Scale(runs=2), ["skidway", "kafka"], tmp_path, resume)
        session.alternate({f"w/3/{name}": lambda name=name: measure(name) for name in ("skidway", "kafka", "nats")})
        return json.loads(path.read_text())

    first = run(results(), resume=False)
    assert calls == ["skidway", "kafka", "skidway", "kafka"]
    assert first["runs"]["w/3/skidway"] == [{"failed": "RuntimeError: broken"}, {"figure": 3}]
    assert run(first, resume=True)["runs"] == {
        "w/3/skidway": [{"figure": 3}, {"figure": 5}],
        "w/3/kafka": [{"figure": 2}, {"figure": 4}],
    }
