import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL_MODEL

from untuned.engines.stopping import Stopper
from untuned.hub import Checkpoint
from untuned.tokenizer import Detokenizer, Tokenizer

small_text = st.text("ab \n", max_size=6)


def run(stops, pieces):
    stopper = Stopper(stops)
    return [*map(stopper.add, pieces), stopper.flush()], stopper.stopped


def expected(stops, text):
    """The rule, applied to the whole text at once."""
    for end in range(1, len(text) + 1):
        ending = [stop for stop in stops if stop and text[:end].endswith(stop)]
        if ending and text[:end].strip():
            return text[: end - max(map(len, ending))].strip(), True
    return text.strip(), False


@given(st.lists(small_text, max_size=3), st.lists(small_text, max_size=8))
def test_any_cutting_gives_the_text_before_the_first_stop(stops, pieces):
    shown, stopped = run(stops, pieces)
    assert ("".join(shown), stopped) == expected(stops, "".join(pieces))


@pytest.mark.parametrize(
    "pieces",
    [[" Yes.\nQuestion: no"], [" Yes", ".\n", "Quest", "ion", ": no"], list("Yes.\nQuestion:")],
)
def test_stop_matches_inside_a_piece_and_across_pieces(pieces):
    shown, stopped = run(["\nQuestion:"], pieces)
    assert ("".join(shown), stopped) == ("Yes.", True)


def test_only_a_possible_stop_is_held_back_and_it_is_flushed():
    assert run(["\nQuestion:"], [" One", "\nQuest"]) == (["One", "", "\nQuest"], False)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.open(SMALL_MODEL))


@given(st.text("aé 日本🦩👩‍🔬\n", max_size=12))
def test_characters_split_over_tokens_come_out_whole(tokenizer, text):
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("Answer 🦩:"))
    assert "".join(map(detokenizer.add, tokenizer.encode_plain(text))) == text


def test_emoji_is_held_until_its_last_token(tokenizer):
    detokenizer = Detokenizer(tokenizer, [])
    *early, last = map(detokenizer.add, tokenizer.encode_plain("🦩"))
    assert (set(early), last) == ({""}, "🦩")
