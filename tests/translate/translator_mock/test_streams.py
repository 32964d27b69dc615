"""The mock takes the language and the current sentence from the stream, and logs to its trace."""

import json

import pytest

from harness.translate.translator_mock.control_api import StreamReport
from harness.translate.translator_mock.stream_registry import (
    OpenStream,
    StreamRegistry,
    select_current_section,
    split_sections,
)
from harness.translate.translator_mock.stream_reporter import MAX_LOGGED_CHARACTERS
from harness.translate.translator_mock.wire_format import TranslationRequest
from tests.support.cli import run_harness
from tests.support.stacks import check_stack

BABY, HOUSE = "The baby is sleeping.", "The house is empty."  # race-1 and race-2


def find_current_clips(text, report, instructions="Translate."):
    request = TranslationRequest("converse", text, instructions)
    section = select_current_section(request, split_sections(request), report)
    return [match.clip.name for match in section.matches]


@pytest.mark.parametrize(
    "text",
    [
        f"Previous sentence: {BABY}\nTranslate: {HOUSE}",
        f"Sentence: {HOUSE}\nContext: {BABY}",
        f"<history>{BABY}</history><speech>{HOUSE}</speech>",
        f"{BABY}\n\n{HOUSE}",
        json.dumps({"text": HOUSE, "context": [BABY]}),
    ],
)
def test_context_is_not_translated(text):
    delivered = StreamReport("a", "de", ("race-1",), ("race-2",))
    in_flight = StreamReport("a", "de", (), ("race-1", "race-2"))
    for report in (delivered, in_flight, None):
        assert find_current_clips(text, report) == ["race-2"]


def test_stream_decides_between_unlabelled_sections():
    report = StreamReport("a", "de", ("race-2",), ("race-1",))
    assert find_current_clips(f"<a>{BABY}</a><b>{HOUSE}</b>", report) == ["race-1"]


def test_adjacent_sentences_are_translated_unless_they_are_announced_context():
    text, both = f"{BABY} {HOUSE}", ["race-1", "race-2"]
    instructions = "Translate only the last sentence."
    delivered = StreamReport("a", "de", ("race-1",), ("race-2",))
    assert find_current_clips(text, delivered) == both  # the server failed to clear its buffer
    assert find_current_clips(text, delivered, instructions) == ["race-2"]
    assert find_current_clips(text, StreamReport("a", "de", (), tuple(both)), instructions) == both


def test_repeated_sentence_is_current_and_unrecognised_speech_is_not_its_context():
    repeated = StreamReport("a", "de", ("race-1",), ("race-1",))
    assert find_current_clips(f"Context: {BABY}\nNow: {BABY}", repeated) == ["race-1"]
    other = StreamReport("a", "de", ("race-1",), ("",))
    assert find_current_clips(f"Context: {BABY}\nNow: Good evening.", other) == []


def test_request_belongs_to_the_stream_that_awaits_its_words():
    registry = StreamRegistry()
    for report in (
        StreamReport("current", "de", ("race-1",), ("race-2",)),
        StreamReport("awaits-the-context", "ja", (), ("race-1",)),
        StreamReport("delivered", "fr", ("race-1", "race-2"), ()),
        StreamReport("closed", "ko", ("race-1",), ("race-2",), is_closed=True),
    ):
        registry.update(OpenStream(report, print))
    sections = split_sections(TranslationRequest("converse", f"Context: {BABY}\nNow: {HOUSE}"))
    assert [stream.report.key for stream in registry.find_streams(sections)] == ["current"]


@pytest.mark.slow
def test_prompt_without_a_language_is_answered_in_each_streams_and_logged(tmp_path):
    secret = "0123456789abcdef" * 2
    # The secret spans the point at which the log truncates.
    prompt = "Translate.".ljust(MAX_LOGGED_CHARACTERS // 2 - 16) + secret + " " * 5000
    options = ("--pair=en:ja", "--pair=en:de", "--only=lifecycle.streams-are-isolated")
    environment = {"SYSTEM_PROMPT": prompt, "HIBIKI_TEST_TOKEN": secret}
    metadata = '[metadata]\nauthorization = { env = "HIBIKI_TEST_TOKEN" }'
    run = check_stack("anthropic", tmp_path, *options, target_tables=metadata, env=environment)
    assert (run.code, run.rules["lifecycle.streams-are-isolated"]) == (0, "pass"), run.text

    traces = [path.read_text() for path in run.out.glob("traces/*/*.jsonl")]
    events = [json.loads(line) for trace in traces for line in trace.splitlines()]
    messages = [event.get("message", {}) for event in events]
    exchanges = [message for message in messages if message.get("is") == "TranslatorExchange"]
    translations = {json.loads(exchange["answer"])["translation"] for exchange in exchanges}
    assert (
        translations >= {m["translation"] for m in messages if m.get("is") == "Sentence"} != set()
    )
    assert {len(exchange["instructions"]) for exchange in exchanges} == {MAX_LOGGED_CHARACTERS}
    assert not any(secret[:16] in trace for trace in traces)
    assert run_harness("replay", run.out, out=tmp_path / "replayed").rules == run.rules
