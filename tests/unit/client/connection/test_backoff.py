from skidway.client._connection.backoff import HEDGE_DELAY, RETRY_PAUSE, Backoff


def after(*round_trips):
    backoff = Backoff()
    for seconds in round_trips:
        backoff.answered_in(seconds)
    return backoff.pause, backoff.hedge_delay


def test_one_slow_answer_slows_nothing_down():
    assert after(0.002, 4.0, 0.9) == after() == (RETRY_PAUSE, HEDGE_DELAY)


def test_slow_answers_are_asked_for_less_often_until_one_is_quick():
    assert after(0.002, 0.25, 0.5, 0.3) == (1.0, 1.0)
    assert after(5.0, 5.0, 5.0) == (2.0, 2.0)
    assert after(5.0, 5.0, 5.0, 0.002) == (RETRY_PAUSE, HEDGE_DELAY)
