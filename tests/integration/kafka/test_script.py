from pathlib import Path

from tests.integration.kafka import script


def test_the_script_gets_apache_kafkas_answers_but_for_the_intended_differences(skidway_broker):
    kafkas = script.kafkas_answers()
    assert all(kafkas[name] != answer for name, answer in script.DIFFERENCES.items())
    parts = [part for part in script.PARTS if part not in script.SECURED_PARTS]
    assert script.run(skidway_broker.kafka_address, parts) == script.skidways_answers(parts)


def test_the_compatibility_page_lists_every_difference():
    page = (Path(__file__).parents[3] / "docs" / "kafka.md").read_text().lower()
    assert [name for name in script.DIFFERENCES if f"| {name.lower()} |" not in page] == []
    total = len(script.kafkas_answers())
    assert f"of its {total} results, {total - len(script.DIFFERENCES)} are the same" in page
