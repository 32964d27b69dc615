"""Rules about StreamConfig's fields."""

from harness.audio.text_metrics import format_quoted, get_base_language, split_words
from harness.core.events import Closed
from harness.core.rules import on
from harness.translate.options import split_pair
from harness.translate.rules.base import FeatureAcceptedRule, RejectionRule, TranslateRule


class EmptySessionId(FeatureAcceptedRule):
    """A config with an empty session_id is accepted."""

    id = "config.empty-session-id"
    level = "must"
    feature_name = "empty session_id"
    feature = "no-session"
    condition = "with an empty session_id"


class Diarization(FeatureAcceptedRule):
    """A config that sets enable_diarization is accepted. The server may ignore the field."""

    id = "config.diarization"
    level = "must"
    feature_name = "diarization"
    feature = "diarization"
    condition = "with enable_diarization set"


class KnownModel(FeatureAcceptedRule):
    """A config whose whisper_model the target is declared to support is accepted."""

    id = "config.known-model"
    level = "must"
    feature_name = "whisper_model"
    feature = "model"
    condition = "with a supported whisper_model"


class UnknownModel(TranslateRule):
    """An unknown whisper_model is either ignored or rejected within bounds.refusal_s."""

    id = "config.unknown-model"
    level = "should"
    anomalies = ("unknown-model",)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if closed.by == "client" or not self.is_applicable:
            return
        timeout_s, elapsed_s = stream.thresholds.refusal_s, closed.at - stream.anomaly_at
        is_rejected = closed.by == "server" and not closed.ok and elapsed_s <= timeout_s
        self.expect(
            is_rejected or (closed.ok and (stream.sentences or not stream.speech.total_ms)),
            f"sentences and status OK, or an error within {timeout_s:g} s (bounds.refusal_s)",
            f"{closed} after {elapsed_s:.2f} s; sentences received: {stream.sentences}",
        )


class UnservedLanguage(RejectionRule):
    """A missing or unsupported src_lang or tgt_lang ends the call with INVALID_ARGUMENT, and the
    status message names a supported language.
    """

    id = "config.unserved-language"
    level = "ours"
    anomalies = ("unserved-language",)
    code = "INVALID_ARGUMENT"

    @on(Closed)
    def on_rejection(self, closed: Closed) -> None:
        if self.is_applicable and closed.code == self.code:
            supported = {
                get_base_language(code) for code in split_pair(self.stream.options.pairs[0])
            }
            self.expect(
                supported & set(split_words(closed.details)),
                f"a message that names a supported language ({', '.join(sorted(supported))})",
                f"the message {format_quoted(closed.details)}",
            )
