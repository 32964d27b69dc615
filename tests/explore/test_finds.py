"""Regression tests for event orders that only generated streams produce."""

from harness.core.evaluation import RuleEvaluator
from harness.core.events import Closed, Opened, Received, Sent
from harness.core.settings import EvaluationSettings
from harness.translate.messages import Config, Control, Live, Sentence
from harness.translate.rules import RULES
from harness.translate.state import TranslateStreamState


def evaluate_events(*events):
    stream = TranslateStreamState(EvaluationSettings())
    evaluator = RuleEvaluator(stream, RULES)
    for event in (Opened(0, "/call"), Sent(0, 0, Config("en", "de", session_id="s")), *events):
        stream.observe(event)
    return evaluator.finish()


def test_a_sentence_before_the_first_live_update_accounts_for_its_row():
    evaluation = evaluate_events(
        Received(1, Sentence("Morgen.", 0, 0, source="Tomorrow.")),
        Received(2, Live(rows=("Tomorrow.",))),
        Received(3, Live(rows=("Tomorrow.", "The birds"))),
        Received(4, Sentence("Die Vögel singen.", 0, 0, source="The birds sing.")),
        Sent(5, 5, Control(end=True)),
        Closed(6, "OK", "", "server"),
    )
    assert evaluation.evidence["live.rows-agree"] == 1
    assert "live.rows-agree" not in evaluation.violations


def test_a_call_that_is_aborted_before_its_first_audio_is_a_violation():
    assert evaluate_events(Closed(0.1, "INTERNAL", "", "server")).violations == {
        "audio.paced-chunks": 1
    }
    assert evaluate_events(Closed(0.1, "RESOURCE_EXHAUSTED", "", "server")).violations == {}
