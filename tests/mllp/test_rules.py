"""Edge cases of the rules, on synthetic events. `selftest` checks that each detects its fault."""

import pytest

from harness.conformance.scenario import load_scenarios
from harness.core.evaluation import RuleEvaluator
from harness.core.events import AnnotationAdded, Closed, HalfClosed, Opened, Received, Sent
from harness.core.executor import ScriptExecutor
from harness.core.settings import EvaluationSettings
from harness.mllp.messages import Audio, CallInfo, SpeechAnnotation, SystemId, Text, Token
from harness.mllp.protocol import create
from harness.mllp.rules import RULES
from harness.mllp.state import MllpCallState
from harness.protocol.grpc import load_bundled_schema
from harness.support.addresses import Endpoint
from harness.support.errors import UsageError
from hibiki_assets.fixtures import clips
from tests.support.mllp import LOGIN

FIRST, SECOND = clips()["medium-1"].text, clips()["medium-2"].text


def evaluate_call(*steps, call_info=None, code="OK", seconds=0):
    """A step is a clip's name, milliseconds of silence, a Token or a Text."""
    call = MllpCallState(EvaluationSettings())
    evaluator = RuleEvaluator(call, RULES)
    for event in (
        Opened(0, ""),
        AnnotationAdded(0, call_info or CallInfo()),
        Sent(0, 0, SystemId(1)),
    ):
        call.observe(event)
    for step in steps:
        if isinstance(step, str):
            clip = clips()[step]
            speech = SpeechAnnotation(
                call.sent_ms, call.sent_ms + clip.duration_ms, clip.text, step
            )
            call.observe(AnnotationAdded(0, speech))
            step = clip.duration_ms
        message = Audio(32 * step, 0) if isinstance(step, int) else step
        call.observe(Received(0, message) if isinstance(message, Text) else Sent(0, 0, message))
    call.observe(HalfClosed(0))
    call.observe(Closed(seconds, code, "", "server"))
    return evaluator.finish(), call


@pytest.mark.parametrize(
    ("text", "violated_rules"),
    [
        (f"{FIRST} <t> {SECOND}", set()),
        (f"{FIRST}<t>{SECOND}", set()),
        (f"{FIRST.removesuffix('river.')} <t> river {SECOND}", set()),
        (f"<t> {FIRST} {SECOND}", {"speech.token-among-words"}),
        (f"{FIRST} {SECOND} <t>", {"speech.token-among-words"}),
        (f"{FIRST} <t> {SECOND} <t>", {"tokens.once"}),
        (f"{FIRST} <T> {SECOND}", {"tokens.returned-unmodified"}),
    ],
)
def test_a_token_between_utterances(text, violated_rules):
    evaluation, _ = evaluate_call("medium-1", Token("<t>"), "medium-2", Text(text, eos=True))
    assert set(evaluation.violations) == violated_rules


def test_hallucinated_words_in_silence_do_not_misplace_a_token():
    text = Text(f"you <a> {FIRST} <b> thank you", eos=True)
    evaluation, _ = evaluate_call(Token("<a>"), 600, "medium-1", 600, Token("<b>"), text)
    assert (evaluation.evidence["tokens.in-place"], evaluation.violations) == (2, {})


def test_speech_that_was_repeated_is_not_duplicated_text():
    text = Text(FIRST, eos=True)
    assert not evaluate_call("medium-1", text, "medium-1", text)[0].violations
    assert "speech.consolidated-once" in evaluate_call("medium-1", text, text)[0].violations


def test_no_text_is_required_after_an_abrupt_half_close():
    assert not evaluate_call("medium-1", Token("<t>"), call_info=CallInfo(abrupt=True))[
        0
    ].violations
    assert len(evaluate_call("medium-1", Token("<t>"))[0].violations) == 2


@pytest.mark.parametrize(("seconds", "is_violation"), [(5, True), (11, False)])
def test_a_stream_may_be_denied_only_once_its_token_has_expired(seconds, is_violation):
    call_info = CallInfo(valid_for_s=10)
    evaluation, call = evaluate_call(
        "medium-1", call_info=call_info, code="PERMISSION_DENIED", seconds=seconds
    )
    assert (bool(evaluation.violations), call.is_rejected_for_capacity) == (
        is_violation,
        not is_violation,
    )


def test_close_before_the_first_step_is_evaluated_with_the_call_info(monkeypatch):
    for variable, value in LOGIN.items():
        monkeypatch.setenv(variable, value)
    client = create().create_client(
        load_bundled_schema("mllp.proto"), Endpoint("127.0.0.1", 9), EvaluationSettings()
    )
    executor = ScriptExecutor(
        client.call_factory.build_unary_call(CallInfo("systems", credential="missing"))
    )
    evaluator = RuleEvaluator(executor.call_spec.state, RULES)
    executor.start(None, 0)
    executor.on_close(0, "OK", "", "server")
    assert evaluator.finish().violations == {"auth.token-required": 1}


def test_quota_that_was_already_exhausted_is_no_evidence_of_running_out():
    call_info = CallInfo(account="quota", expect="quota-runs-out")
    assert (
        "quota.runs-out"
        not in evaluate_call(call_info=call_info, code="RESOURCE_EXHAUSTED")[0].evidence
    )
    assert (
        "quota.runs-out"
        in evaluate_call(900, call_info=call_info, code="RESOURCE_EXHAUSTED")[0].evidence
    )


@pytest.mark.parametrize("answer", ["{words} {token}", "{words}", "{token}"])
def test_a_long_stream_takes_bounded_memory(answer):
    steps = []
    for number in range(600):
        token = f"<{number}>"
        steps += ["medium-1", Token(token), Text(answer.format(words=FIRST, token=token), eos=True)]
    evaluation, call = evaluate_call(*steps)
    transcript = call.transcript
    assert len(transcript.segment.reference) <= 2000
    assert len(transcript.pending) <= 256
    assert bool(evaluation.violations) == (answer != "{words} {token}")


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ("{steps: [system, token: the]}", "to differ from speech"),
        ("{steps: [token: <a>, token: <a>]}", "an earlier token"),
        ("{call: systems, steps: [system]}", "is not allowed otherwise"),
        ("{call: systems, expect: node-gone}", "call: list-nodes"),
        ("{steps: [system], packet_bytes: 1}", "mean size must be at least 32"),
        ("{steps: [cancel, system]}", "last step"),
        ("{steps: [say: shrt-1]}", "short-1"),
    ],
)
def test_scenario_validation_errors(tmp_path, stream, message):
    (tmp_path / "mine.yaml").write_text(f"streams: [{stream}]")
    with pytest.raises(UsageError, match=message):
        load_scenarios(create(), [tmp_path / "mine.yaml"])
