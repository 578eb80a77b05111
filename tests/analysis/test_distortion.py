import json
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decodescope.analysis.tokens.distortion import by_place, distortion, distortion_totals
from decodescope.analysis.tokens.json_paths import JsonPaths
from decodescope.analysis.tokens.places import span_places
from paper import EOS, paper_session

KEYS = st.text('ab"\\{[:, ', min_size=1)


def test_each_token_belongs_to_the_path_at_which_its_mask_was_computed():
    expected = [
        ("{", "/"),
        (' "na', "/ (structure)"),
        ('me":', "/ (structure)"),
        (' "a\\', "/name"),
        ('"},', "/name"),
        ('",', "/name"),
        ('"n":[', "/ (structure)"),
        ("12", "/n/*"),
        (',{"k":', "/n/*"),
        ("null ", "/n/*/k"),
        ("}", "/n/* (structure)"),
        ("]", "/n (structure)"),
        ("}", "/ (structure)"),
    ]
    places = JsonPaths().of(piece.encode() for piece, _ in expected)
    assert list(places) == [place for _, place in expected]


def test_other_grammars_are_grouped_by_span():
    places = list(span_places([b"a", b"\n", *[b"b"] * 7]))
    assert places == ["a\\n"] * 2 + ["bbbbbb"] * 6 + ["b"]


@pytest.fixture
def session():
    session = paper_session([b"a\n", b"b", b"c", EOS], grammar=True, forward_ms=[90, 7, 8, 9])
    session.steps["batch"] = 1
    session.tokens["mask_ms"] = [1, 2, 4, 1]
    session.probes["logprob"] = np.log([1 / 2, 1 / 64, 1 / 64, 1 / 4])
    session.probes["allowed_logprob"] = np.log([1 / 2, 1 / 32, 1, 1 / 4])
    session.probes["allowed_count"] = [1, 5, 9, 1]
    session.probes["wanted_id"] = [-1, 3, -1, 3]
    return session


def test_an_odd_token_is_the_grammars_doing_or_an_unlucky_draw(session):
    effect = distortion(session)
    assert effect.bits == pytest.approx([1, 5, 0, 2])
    assert (effect.odd_by.tolist(), effect.wanted.tolist()) == (
        ["", "grammar", "draw", ""],
        [-1, 3, -1, 3],
    )
    # Two tokens were forced, but the first needed its prefill anyway.
    assert distortion_totals(session) == pytest.approx((8, 2, 1, 1, 2, 9))


def test_places_add_up_their_tokens(session):
    costliest, other = by_place(session)
    assert costliest[:5] == ("bc</s>", 3, 7, 7 / 8, 2) and other.tokens == 1
    assert costliest[5:] == pytest.approx((7, 2, 1, 1, 7))


def test_nothing_is_claimed_without_the_full_mask(session):
    session.probes["allowed_logprob"][2] = math.nan
    assert distortion_totals(session) is by_place(session)[0].bits is None


def test_the_likeliest_allowed_token_is_never_an_unlucky_draw(session):
    session.probes["best_allowed_logprob"] = session.probes["logprob"]
    assert distortion(session).odd_by.tolist() == ["", "grammar", "", ""]


@given(st.recursive(st.integers(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)))
def test_every_number_is_at_its_path_however_the_text_is_cut(value):
    def numbers(value, path):
        if isinstance(value, int):
            return [path or "/"]
        steps = value.items() if isinstance(value, dict) else (("*", item) for item in value)
        spelled = ((json.dumps(key)[1:-1], item) for key, item in steps)
        return [number for key, item in spelled for number in numbers(item, f"{path}/{key}")]

    text, paths = json.dumps(value).encode(), JsonPaths()
    by_byte = paths.of(text[index : index + 1] for index in range(len(text)))
    starts = [number.start() for number in re.finditer(rb"-?\d+", text)]
    assert [by_byte[start] for start in starts] == numbers(value, "")
    assert paths.of(text[index : index + 3] for index in range(0, len(text), 3)) == by_byte[::3]


def test_an_output_that_nests_without_end_has_paths_of_bounded_length():
    places = JsonPaths().of([b"["] * 5000 + [b"]"] * 4999 + [b",", b"1"])
    assert max(map(len, places)) < 300 and places[-1] == "/*"
