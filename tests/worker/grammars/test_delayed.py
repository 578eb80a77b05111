"""A grammar that starts after a text, held to a regex over the whole output."""

import json
import random

import pytest
import regex

import tiny
from decodescope.spec.groups.grammar import Grammar
from decodescope.worker.grammars.cursor import Cursor, can_roll_back
from decodescope.worker.grammars.engines import PreparedEngine
from decodescope.worker.tokenization.vocabulary import Vocabulary
from matchers import masked_in

# Tokens that hold parts of the text, all of it, and more than it.
PIECES = [b"<<", b"</", b"t>", b">1", b">12", b">x", b"t>13", b"</t>", b"</t>1", b"</t>2", b">\xe2"]
VOCABULARY = Vocabulary(
    [b"<s>", b"</s>", *(bytes([byte]) for byte in range(1, 256)), *PIECES],
    frozenset([tiny.BOS, tiny.EOS]),
    (tiny.EOS,),
)
ID = {piece: token for token, piece in enumerate(VOCABULARY.pieces)}
SCHEMA = json.dumps({"enum": [12, 13]})


def start(engine_name, after):
    grammar = Grammar(format="json", text=SCHEMA, engine=engine_name, after=after)
    return PreparedEngine(engine_name, VOCABULARY).compile(grammar)


def expected(after, output):
    def may_be(text, partial):
        _, came, rest = text.partition(after.encode())
        return not came or bool(regex.fullmatch(b"1[23]", rest, partial=partial))

    tokens = {token for piece, token in ID.items() if may_be(output + piece, True)} - {tiny.EOS}
    return tokens | ({tiny.EOS} if may_be(output, False) else set())


@pytest.mark.parametrize("after", ["</t>", "<</t>", ">", "<s>"])
def test_every_mask_is_that_of_free_text_and_then_the_grammar(engine_name, after):
    compiled, chooser, started = start(engine_name, after), random.Random(0), 0
    likely = {ID[piece] for piece in [*PIECES, b"<", b"/", b"t", b">", b"1", b"2", b"3", b"<s>"]}
    for _ in range(25):
        matcher, output = compiled.fork(), b""
        while len(output) < 40:
            wanted = expected(after, output)
            # llama.cpp's grammars allow blanks after a value.
            blanks = {ID[bytes([byte])] for byte in b" \t\r\n"} - wanted
            assert masked_in(matcher, VOCABULARY) - blanks == wanted, output
            assert matcher.is_waiting() == (after.encode() not in output)
            if not (choices := sorted(wanted & likely)):
                started += 1
                break
            matcher.advance(token := chooser.choice(choices))
            output += VOCABULARY.pieces[token]
    assert started


def test_drafts_move_over_the_text_and_back(engine_name):
    matcher, drafts = start(engine_name, "</t>"), [b"a", b"</", b"t", b">1", b"2"]
    cursor = Cursor(matcher, VOCABULARY, can_roll_back(matcher))
    cursor.begin([ID[piece] for piece in drafts])
    for depth in (5, 4, 3, 5, 2, 4, 0):
        assert cursor.reach(depth)
        tokens = masked_in(cursor.matcher, VOCABULARY) - {ID[bytes([one])] for one in b" \t\r\n"}
        assert tokens <= (wanted := expected("</t>", b"".join(drafts[:depth])))
        assert len(wanted - tokens) <= 4
