import pytest

from reference_server.languages import is_sentence_end
from reference_server.pipeline.segments import Segmenter, join_words
from reference_server.profiles.profile import Profile
from reference_server.recogniser import Word


def split_text(text, **profile):
    """Words last 250 ms. "_" is a pause of that length, and "|" a change of speaker."""
    segmenter, sentences, speaker = Segmenter(Profile(**profile)), [], 1
    for n, token in enumerate(text.split()):
        speaker += token == "|"
        if token not in "_|":
            sentences += segmenter.add(Word(token, n * 4000, (n + 1) * 4000, speaker))
    return [join_words(words) for words in sentences + segmenter.drain()]


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        ({}, ["Yes.", '"Is it?"', "It is."]),
        ({}, ["Dr. Lee comes at 3 p.m. today."]),
        ({}, ["When we got there, it rained."]),
        ({"skip_post_stitcher": True}, ["When we got there,", "it rained."]),
        ({"skip_post_stitcher": True}, ["Well, it rained."]),
        ({"skip_post_stitcher": True, "pre_buffer_min_words": 1}, ["Well,", "it rained."]),
        ({"smart_chunking": False}, ["Yes. It is."]),
        ({"skip_post_stitcher": True, "pre_buffer_max_words": 2}, ["a b", "c d", "e"]),
        ({"skip_post_stitcher": True, "pre_buffer_max_s": 0.75}, ["a b c", "d"]),
        ({"max_sentence_s": 2, "pre_buffer_max_words": 4}, ["a b c d,", "e f g h i"]),
    ],
)
def test_sentence_boundaries(profile, expected):
    assert split_text(" ".join(expected), **profile) == expected


def test_smart_chunking_splits_full_buffer_at_pause():
    profile = {"skip_post_stitcher": True, "pre_buffer_max_words": 6}
    assert split_text("a b c d _ e f g", **profile) == ["a b c d", "e f g"]
    assert split_text("a b c d _ e f g", **profile, smart_chunking=False) == ["a b c d e f", "g"]


def test_sentence_has_one_speaker():
    assert split_text("so I | no you") == ["so I", "no you"]


def test_unpunctuated_speech_is_split_at_max_duration():
    assert [len(sentence.split()) for sentence in split_text("a " * 100)] == [48, 48, 4]


def test_japanese_is_joined_without_spaces():
    assert join_words([Word(text, 0, 0, language="ja") for text in ("今日", "は")]) == "今日は"


@pytest.mark.parametrize(
    ("word", "expected", "strict"),
    [
        ("done.", True, True),
        ("です。", True, True),
        ("है।", True, True),
        ('"Stop!"', True, False),
        ("well…", True, False),
        ("Dr.", False, False),
        ("then,", False, False),
        ("", False, False),
    ],
)
def test_sentence_end_detection(word, expected, strict):
    assert (is_sentence_end(word), is_sentence_end(word, strict=True)) == (expected, strict)
