from tests.integration.kafka import script


def test_the_script_gets_apache_kafkas_answers_but_for_the_intended_differences(skidway_broker):
    kafkas = script.kafkas_answers()
    assert all(kafkas[name] != answer for name, answer in script.DIFFERENCES.items())
    assert script.run(skidway_broker.kafka_address) == kafkas | script.DIFFERENCES
