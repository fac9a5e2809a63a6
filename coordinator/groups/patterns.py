"""Regular expressions over topic names, in the syntax of RE2, which Kafka's consumer protocol prescribes.

Python's `re` backtracks, so one short pattern could hold a broker for years, and RE2's own binding has no wheel for
musl. So a pattern becomes a finite automaton here, which reads each character of a name once. The work of building its
transitions is counted, and a pattern that needs too much is refused. Topic names have only 65 characters to choose
from, so a class is simply the set of those that it admits.
"""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from skidway.coordinator.groups.classic_model import Rejected, RejectionReason

MAX_PATTERN_BYTES = 4096
MAX_NESTING = 50
MAX_REPEAT = 1000
MAX_STATES = 10_000
MAX_STEPS = 1_000_000

_STEPS_PER_TRANSITION = 10  # For keeping it, so that the limit on steps bounds the memory too.
_WORD = frozenset(string.ascii_letters + string.digits + "_")
_ANY = _WORD | {".", "-"}
_PERL_CLASSES = {"d": frozenset(string.digits), "w": _WORD, "s": frozenset[str]()}
_POSIX_CLASSES: dict[str, Iterable[str]] = {
    **dict.fromkeys(("ascii", "graph", "print"), _ANY),
    **dict.fromkeys(("blank", "cntrl", "space"), ""),
    "alnum": _WORD - {"_"},
    "alpha": string.ascii_letters,
    "digit": string.digits,
    "lower": string.ascii_lowercase,
    "punct": "._-",
    "upper": string.ascii_uppercase,
    "word": _WORD,
    "xdigit": string.hexdigits,
}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_REPEAT = r"[*+?]|\{(\d+)(,(\d*))?\}"
_EDGE = ""  # In place of the character before a name's first, or after its last.

_Assertion = Callable[[str, str], bool]
_ASSERTIONS: dict[str, _Assertion] = {
    **dict.fromkeys(("^", r"\A"), lambda before, _: before == _EDGE),
    **dict.fromkeys(("$", r"\z"), lambda _, after: after == _EDGE),
    r"\b": lambda before, after: (before in _WORD) != (after in _WORD),
    r"\B": lambda before, after: (before in _WORD) == (after in _WORD),
}


class _Choice(NamedTuple):
    sequences: list[list[_Node]]


class _Repeat(NamedTuple):
    node: _Node
    least: int
    most: int | None


_Node = frozenset[str] | _Assertion | _Choice | _Repeat


def matching(pattern: str, names: Iterable[str]) -> tuple[str, ...]:
    """Those that match from their first character to their last."""
    if (size := len(pattern.encode())) > MAX_PATTERN_BYTES:
        _refuse(pattern, f"it has {size:,} bytes, and the limit is {MAX_PATTERN_BYTES:,}")
    return tuple(filter(_Automaton(pattern).matches, names))


def _refuse(pattern: str, reason: str) -> NoReturn:
    raise Rejected(RejectionReason.BAD_PATTERN, f"the regular expression {pattern[:200]!r} cannot be used: {reason}")


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0
        self._ignore_case = False

    def parse(self) -> _Node:
        node = self._choice(0)
        if self._at < len(self._pattern):
            self._fail("a ) closes nothing")
        return node

    def _take(self, token: str) -> re.Match[str] | None:
        found = re.compile(token, re.DOTALL | re.ASCII).match(self._pattern, self._at)
        if found:
            self._at = found.end()
        return found

    def _fail(self, reason: str) -> NoReturn:
        _refuse(self._pattern, f"{reason}, near character {self._at}; the syntax is that of RE2")

    def _choice(self, depth: int) -> _Choice:
        if depth > MAX_NESTING:
            self._fail(f"its groups are nested more than {MAX_NESTING} deep")
        sequences: list[list[_Node]] = [[]]
        while not self._take(r"(?=\))|\Z"):
            if self._take(r"\|"):
                sequences.append([])
            elif repeat := self._take(_REPEAT):
                if not sequences[-1]:
                    self._fail(f"{repeat[0][:20]} repeats nothing")
                sequences[-1].append(self._repeat(sequences[-1].pop(), repeat))
            else:
                sequences[-1] += self._atoms(depth)
        return _Choice(sequences)

    def _repeat(self, node: _Node, repeat: re.Match[str]) -> _Repeat:
        self._take(r"\?")  # Reluctance changes nothing when the whole name must match.
        if self._take(_REPEAT) or isinstance(node, _Repeat):
            self._fail("a repetition is repeated")
        if repeat[1] is None:
            return _Repeat(node, int(repeat[0] == "+"), 1 if repeat[0] == "?" else None)
        least = int(repeat[1])
        most = least if repeat[2] is None else int(repeat[3]) if repeat[3] else None
        if not least <= (least if most is None else most) <= MAX_REPEAT:
            self._fail(f"the counts of a repetition must be in order, and at most {MAX_REPEAT}")
        return _Repeat(node, least, most)

    def _atoms(self, depth: int) -> list[_Node]:
        if self._take(r"\("):
            return self._group(depth)
        if assertion := self._take(r"[$^]|\\[AzbB]"):
            return [_ASSERTIONS[assertion[0]]]
        if quoted := self._take(r"\\Q(.*?)(?:\\E|\Z)"):
            return [self._class(character) for character in quoted[1]]
        if bracket := self._take(r"\[(\^?)"):
            return [self._class(self._bracketed(), negated=bool(bracket[1]))]
        if self._take(r"\."):
            return [_ANY]
        named = self._named_class()
        return [self._class(self._character()) if named is None else named]

    def _group(self, depth: int) -> list[_Node]:
        outside = self._ignore_case
        if flags := self._take(r"\?([imsU]*)(?:-([imsU]+))?([:)])"):
            self._ignore_case = (outside or "i" in flags[1]) and "i" not in (flags[2] or "")
            if flags[3] == ")":
                return []
        elif not self._take(r"\?P?<\w+>") and self._take(r"\?"):
            self._fail("there is no such kind of group, and no looking ahead or behind")
        node = self._choice(depth + 1)
        if not self._take(r"\)"):
            self._fail("a ( is not closed")
        self._ignore_case = outside
        return [node]

    def _bracketed(self) -> set[str]:
        members: set[str] = set()
        start = self._at
        while self._at == start or not self._take(r"\]"):
            if posix := self._take(r"\[:(\^?)(\w+):\]"):
                if posix[2] not in _POSIX_CLASSES:
                    self._fail("there is no class of that name")
                members |= self._class(_POSIX_CLASSES[posix[2]], negated=bool(posix[1]))
            elif (named := self._named_class()) is not None:
                members |= named
            else:
                low = self._character()
                high = self._character() if self._take(r"-(?!\])") else low
                if high < low:
                    self._fail("a range runs backwards")
                members.update(character for character in _ANY if low <= character <= high)
        return members

    def _named_class(self) -> frozenset[str] | None:
        if perl := self._take(r"\\([dwsDWS])"):
            return self._class(_PERL_CLASSES[perl[1].lower()], negated=perl[1].isupper())
        if named := self._take(r"\\([pP])(?:([CLMNPSZ])|\{([CLMNPSZ][a-z]?)\})"):
            members = [c for c in _ANY if unicodedata.category(c).startswith(named[2] or named[3])]
            return self._class(members, negated=named[1] == "P")
        return None

    def _character(self) -> str:
        if code := self._take(r"\\x(?:([0-9a-fA-F]{2})|\{([0-9a-fA-F]{1,5})\})"):
            return chr(int(code[1] or code[2], 16))
        if control := self._take(r"\\([afnrtv])"):
            return _CONTROLS[control[1]]
        if plain := self._take(r"\\([^a-zA-Z0-9])|([^\\])"):
            return plain[1] or plain[2]
        self._fail("there is no such escape, and no backreference" if self._take(r"\\") else "a [ is not closed")

    def _class(self, characters: Iterable[str], *, negated: bool = False) -> frozenset[str]:
        members = _ANY.intersection(characters)
        if self._ignore_case:
            members |= {character.swapcase() for character in members}
        return _ANY - members if negated else members


class _Automaton:
    """Thompson's construction. Each set of states that a name reaches is numbered, and its transitions are kept."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._steps = 0
        # What each state tests, if anything, and the states that follow it. State 0 accepts.
        self._states: list[tuple[frozenset[str] | _Assertion | None, list[int]]] = [(None, [])]
        self._sets: list[tuple[tuple[int, ...], str]] = [((self._build(_Parser(pattern).parse(), 0),), _EDGE)]
        self._numbers = {self._sets[0]: 0}
        self._transitions: list[dict[str, int]] = [{}]

    def matches(self, name: str) -> bool:
        at, transitions = 0, self._transitions
        for character in (*name, _EDGE):
            if character not in transitions[at]:
                transitions[at][character] = self._follow(at, character)
            at = transitions[at][character]
            if not self._sets[at][0]:
                return False
        return True

    def _add(self, test: frozenset[str] | _Assertion | None, following: list[int]) -> int:
        if len(self._states) >= MAX_STATES:
            _refuse(self._pattern, f"its repetitions come to more than {MAX_STATES:,} items; use smaller counts")
        self._states.append((test, following))
        return len(self._states) - 1

    def _build(self, node: _Node, then: int) -> int:
        """The state from which `node` leads to `then`. Every call adds a state, so their limit bounds the time too."""
        if isinstance(node, _Choice):
            starts = []
            for sequence in node.sequences:
                starts.append(self._add(None, [then]) if not sequence else then)
                for item in reversed(sequence):
                    starts[-1] = self._build(item, starts[-1])
            return self._add(None, starts)
        if not isinstance(node, _Repeat):
            return self._add(node, [then])
        start = self._add(None, [then])
        if node.most is None:
            self._states[start][1].append(self._build(node.node, start))
        else:
            for _ in range(node.most - node.least):
                start = self._add(None, [self._build(node.node, start), then])
        for _ in range(node.least):
            start = self._build(node.node, start)
        return start

    def _follow(self, number: int, character: str) -> int:
        states, before = self._sets[number]
        pending, seen, reached = list(states), set(states), set[int]()
        while pending:
            test, following = self._states[pending.pop()]
            if isinstance(test, frozenset):
                if character in test:
                    reached.update(following)
            elif test is None or test(before, character):
                pending += [state for state in following if state not in seen]
                seen.update(following)
        self._steps += _STEPS_PER_TRANSITION + len(seen)
        if self._steps > MAX_STEPS:
            _refuse(self._pattern, "matching it against the cluster's topics takes too long; use a simpler one")
        if character == _EDGE and 0 in seen:
            reached.add(0)
        key = tuple(sorted(reached)), "_" if character in _WORD else "-"
        if key not in self._numbers:
            self._numbers[key] = len(self._sets)
            self._sets.append(key)
            self._transitions.append({})
        return self._numbers[key]
