import pytest

from harness.translate.translator_mock.control_api import build_isolated_environment
from harness.translate.translator_mock.language import find_prompt_languages
from harness.translate.translator_mock.responses import (
    build_echo,
    build_translation,
    find_clip_matches,
)
from hibiki_assets.fixtures import clips

PROMPT = "Answer with the correct translation. If there is a problem, give an empty line: "


def find_clips(text):
    return [(match.clip.name, match.is_complete) for match in find_clip_matches(text)]


def test_every_clip_is_found_alone_and_in_a_prompt():
    for name, clip in clips().items():
        assert find_clips(f"<speech>{clip.text}</speech>") == [(name, True)]
        if len(clip.words) > 1:
            assert find_clips(PROMPT + clip.text) == [(name, True)]
    assert find_clips(PROMPT) == []


def test_misrecognised_words_partial_clips_and_several_clips():
    assert (
        find_clips("the babies is sleeping")
        == find_clips("The baby is slipping")
        == [("race-1", True)]
    )
    assert find_clips("The baby") == find_clips("sleeping.") == [("race-1", False)]
    parts = [
        build_translation(text, find_clip_matches(text), "de")
        for text in ("The baby", "is sleeping.")
    ]
    assert " ".join(parts) == "Das Baby schläft."
    both = "The house is empty. The baby is sleeping."
    assert (
        build_translation(both, find_clip_matches(both), "de")
        == "Das Haus ist leer. Das Baby schläft."
    )


def test_other_speech_gets_a_placeholder_in_the_languages_script():
    assert "한국어" in build_translation("Good evening", [], "ko")
    assert build_translation("Good evening", [], "de") != build_translation("Good night", [], "de")


def test_translation_that_is_sent_back_keeps_its_marker():
    polish = "Smooth this: T2 Das Baby schläft."
    assert build_echo(polish, []) == build_translation(polish, [], "de") == "T2 Das Baby schläft."


@pytest.mark.parametrize(
    ("prompt", "language"),
    [
        ("Translate from English into Japanese.", "ja"),
        ("Keep French names. Translate to German.", "de"),
        (
            'in the language with the code "en". Translate it into the language with the code "it"',
            "it",
        ),
        ('Translate it into the language with the code "sw".', "sw"),
        ("Translate to pt-PT", "pt"),
        ("src_lang: en, tgt_lang: ko", "ko"),
        ("Translate this from English to Swahili.", "Swahili"),
        ("en->hi", "hi"),
        ("次の文を日本語に翻訳してください", "ja"),
        ("Join the fragments. Add to it no words, and do not translate.", None),
        ("Polish the English text.", None),
    ],
)
def test_target_language_is_detected_in_a_prompt(prompt, language):
    for languages in (find_prompt_languages(prompt, ""), find_prompt_languages("", prompt)):
        assert languages.resolve_target([]) == language
        assert languages.is_translation == bool(language)


@pytest.mark.parametrize(
    ("prompt", "is_translation"),
    [
        ("Translate.", True),
        ("Listen carefully, then translate the speech.", True),
        ("You are a professional conference interpreter.", True),
        ("Reply with the translation alone.", True),
        ("Repair this transcript before it is translated. Never translate it.", False),
        ("You join fragments for a translation service.", False),
    ],
)
def test_translation_is_distinguished_from_post_stitching(prompt, is_translation):
    assert find_prompt_languages(prompt, "").is_translation == is_translation


@pytest.mark.parametrize(
    ("prompt", "stream_languages", "expected"),
    [
        ("Translate.", ["ja"], "ja"),
        ("Translate. Keep French names.", ["ja"], "ja"),
        ("Translate. Never translate names into French.", ["ja"], "ja"),
        ("Translate it according to Acme's glossary.", ["ja"], "ja"),
        ("Translate quotations into French, and the rest into Japanese.", ["ja"], "ja"),
        ("Keep Japanese names. Translate into German.", ["ja", "de"], "de"),
        ("Refer to Japanese titles as they are. Output language: German", ["ja", "de"], "de"),
        # These servers ignore tgt_lang.
        ("Translate into German.", ["ja"], "de"),
        ('Translate it into the language with the code "de".', ["ja"], "de"),
        ("Target language: German", ["ja"], "de"),
    ],
)
def test_stream_decides_the_language_unless_the_prompt_requests_only_another(
    prompt, stream_languages, expected
):
    assert find_prompt_languages(prompt, "").resolve_target(stream_languages) == expected


def test_a_child_keeps_none_of_the_users_aws_settings_but_the_region():
    user_environment = {
        "AWS_PROFILE": "work",
        "AWS_BEARER_TOKEN_BEDROCK": "key",
        "AWS_REGION": "eu-west-1",
    }
    changes = build_isolated_environment(
        "http://127.0.0.1:1", user_environment | {"NO_PROXY": "intranet", "HOME": "/home"}
    )
    assert changes["AWS_PROFILE"] is changes["AWS_BEARER_TOKEN_BEDROCK"] is None
    assert changes["AWS_DEFAULT_REGION"] == "eu-west-1"
    assert changes["no_proxy"] == "intranet,127.0.0.1"
    assert "HOME" not in changes
