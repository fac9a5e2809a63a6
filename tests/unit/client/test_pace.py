from skidway.client._pace import PATIENCE, RETRY_PAUSE, Pace


def after(*round_trips):
    pace = Pace()
    for seconds in round_trips:
        pace.answered_in(seconds)
    return pace.pause, pace.patience


def test_one_slow_answer_slows_nothing_down():
    assert after(0.002, 4.0, 0.9) == after() == (RETRY_PAUSE, PATIENCE)


def test_slow_answers_are_asked_for_less_often_until_one_is_quick():
    assert after(0.002, 0.25, 0.5, 0.3) == (1.0, 1.0)
    assert after(5.0, 5.0, 5.0) == (2.0, 2.0)
    assert after(5.0, 5.0, 5.0, 0.002) == (RETRY_PAUSE, PATIENCE)
