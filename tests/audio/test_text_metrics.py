from hypothesis import example, given
from hypothesis import strategies as st
from rapidfuzz import fuzz

from harness.audio.text_metrics import extract_letters, has_similar_word, split_words


@given(st.text(st.characters(max_codepoint=127), max_size=30))
def test_ascii_fast_path_matches_unicode_path(text):
    assert split_words(f"{text} é") == [*split_words(text), "é"]
    assert extract_letters(f"{text} é") == f"{extract_letters(text)}é"


WORDS = st.text("abcd", min_size=1, max_size=9)


@given(WORDS, st.lists(WORDS, max_size=3))
@example("abcde", ["abc"])  # the shortest common subsequence that reaches the threshold
def test_similarity_prefilter_has_no_false_negative(word, hypothesis):
    is_similar = any(fuzz.ratio(word, other) >= 75 for other in hypothesis)
    assert has_similar_word(word, hypothesis) == (is_similar or word in "".join(hypothesis))


def test_words_in_spaced_and_unspaced_scripts():
    assert split_words("Don't STOP, Jürgen: 駅へ!") == ["don't", "stop", "jürgen", "駅", "へ"]
