import random
import re

import pytest

from skidway.coordinator.groups.classic_model import Rejected, RejectionReason
from skidway.coordinator.groups.patterns import matching

NAMES = ["orders", "orders.eu", "orders-eu", "Orders", "eu_7", "a"]


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        ("orders", "orders"),
        ("rder", ""),
        ("(^orders.+)|(^a)", "orders.eu orders-eu a"),
        (r"\Qorders.\Eeu", "orders.eu"),
        (r"\Aorders\x2deu\z", "orders-eu"),
        ("(?i)ORDERS", "orders Orders"),
        ("(?i:o)RDERS", ""),
        ("(?i)[^O].*", "eu_7 a"),
        ("(?i)o(?-i)rders", "orders Orders"),
        (r"(?P<one>\pL+)_(?<two>[[:digit:]])", "eu_7"),
        (r"\p{Lu}[[:^punct:]]*", "Orders"),
        ("[]a]", "a"),
        ("orders[.-]eu", "orders.eu orders-eu"),
        ("a{,1}", ""),
        ("é|a", "a"),
    ],
)
def test_the_syntax_is_that_of_re2_and_the_whole_name_must_match(pattern, matched):
    assert matching(pattern, NAMES) == tuple(matched.split())


def test_random_patterns_match_what_pythons_own_engine_matches():
    rng = random.Random(1)

    def pattern(depth):
        def item():
            if rng.random() < 0.1:
                return rng.choice(["^", "$", r"\b", r"\B"])
            atoms = ["a", "b", ".", r"\.", "[ab]", "[^a]", r"\w", r"\W", r"\d", "[0-a]"]
            atom = f"({pattern(depth - 1)})" if depth and rng.random() < 0.3 else rng.choice(atoms)
            return atom + rng.choice(["", "", "*", "+", "?", "*?", "{2}", "{0,2}", "{1,}"])

        return "|".join("".join(item() for _ in range(rng.randrange(4))) for _ in range(rng.randint(1, 2)))

    names = ["".join(rng.choices("ab.1", k=rng.randint(1, 4))) for _ in range(40)]
    results = {text: matching(text, names) for text in (pattern(2) for _ in range(300))}
    assert results == {text: tuple(filter(re.compile(text).fullmatch, names)) for text in results}
    assert sum(0 < len(found) < len(names) for found in results.values()) > 100


def test_any_text_is_matched_or_refused():
    rng, outcomes = random.Random(2), set()
    for _ in range(2000):
        try:
            matching("".join(rng.choices(r"()[]{}|*+?\^$-:,.aipxQE01é", k=rng.randrange(9))), NAMES)
            outcomes.add(None)
        except Rejected as rejected:
            outcomes.add(rejected.reason)
    assert outcomes == {None, RejectionReason.BAD_PATTERN}


@pytest.mark.parametrize("pattern", ["(a+)+b", "(a|aa)*b", "(.*){30}b", "((a*)*)*b"])
def test_a_pattern_that_would_backtrack_for_ever_is_answered(pattern):
    assert matching(pattern, ["a" * 249, "a" * 248 + "b"]) == ("a" * 248 + "b",)


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        ("a" * 4097, "4,097 bytes"),
        ("(" * 2000 + ")" * 2000, "nested"),
        ("((a{1000}){1000}){1000}", "repetitions"),
        ("(((){1000}){1000}){1000}", "repetitions"),
        ("a{" + "9" * 4000 + "}", "at most 1000"),
        ("(.*a.{200}){9}", "takes too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_pattern_past_a_limit_is_refused(pattern, reason):
    rng = random.Random(3)
    with pytest.raises(Rejected, match=reason):
        matching(pattern, ("".join(rng.choices("ab", k=249)) for _ in range(20_000)))
