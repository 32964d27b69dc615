"""Base classes and clip identification that several TranslateStream rule groups share."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import ClassVar

from harness.audio.text_metrics import (
    MAX_EVALUATED_CHARACTERS,
    MIN_DISTINCTIVE_WORDS,
    find_unsent_clip,
    get_base_language,
    split_words,
)
from harness.core.events import Closed
from harness.core.rules import LATE_OUTPUT, MISSING_OUTPUT, UNEXPECTED_CLOSE, Rule, on
from harness.translate.alignment import (
    MAX_SENTENCES_PER_UTTERANCE,
    AlignedSegment,
    Arrival,
    UtteranceState,
)
from harness.translate.state import InputAnomaly, OptionalFeature, TranslateStreamState
from hibiki_assets.fixtures import clips

# What the rules report when a wrong span aligns a sentence with the wrong speech, or with none.
MISALIGNMENT_EFFECTS = (
    *(MISSING_OUTPUT, LATE_OUTPUT, "audio.no-speech-no-sentence"),
    *("flush.no-repeat", "flush.nothing-pending", "flush.is-quicker"),
)

_LATIN = "a-zÀ-ɏ"
_SCRIPTS = {
    "ja": "\u3040-\u30ff\u4e00-\u9fff",
    "zh": "\u4e00-\u9fff",
    "ko": "\uac00-\ud7af",
    "el": "\u0370-\u03ff",
    "he": "\u0590-\u05ff",
    "th": "\u0e00-\u0e7f",
    "hi": "\u0900-\u097f",
    **dict.fromkeys(("ru", "uk", "bg"), "\u0400-\u04ff"),
    **dict.fromkeys(("ar", "fa", "ur"), "\u0600-\u06ff"),
    **dict.fromkeys(("en", "de", "fr", "es", "it", "pt", "nl", "ro", "pl", "sv", "no"), _LATIN),
}
_LETTERS = {language: re.compile(f"[{script}]", re.I) for language, script in _SCRIPTS.items()}
_KANA = re.compile("[\u3040-\u30ff]")
# German function words. Stems such as "hotel" also occur in other languages.
_GERMAN = {"der", "das", "und", "ist", "ein", "eine", "einen", "einem", "wird", "hat", "dem"}


def get_close_symptom(closed: Closed) -> str:
    return f"{UNEXPECTED_CLOSE}:{closed.code}"


def describe_missing_sentence(stream: TranslateStreamState, segment: AlignedSegment) -> str | None:
    """Describe the speech of `segment` that required a sentence and got none, if there is any."""
    first = segment.utterances[0]
    if not segment.sentences:
        if first.requires_sentence and not first.after_end:
            return f"no sentence was received for {first.start_ms}-{first.end_ms} ms"
    elif not stream.settings.speech:
        for utterance in segment.utterances:
            if interval := _find_uncovered_speech(stream, utterance):
                return f"its sentences cover only part of it, not {interval[0]}-{interval[1]} ms"
    return None


def _find_uncovered_speech(
    stream: TranslateStreamState, utterance: UtteranceState
) -> tuple[int, int] | None:
    # Only an unaltered bundled clip is known to be speech throughout.
    is_clean_clip = utterance.utterance.clip and not utterance.utterance.is_altered
    if not (utterance.sentences and utterance.requires_sentence and is_clean_clip):
        return None
    if utterance.after_end or len(utterance.sentences) >= MAX_SENTENCES_PER_UTTERANCE:
        return None
    edge_ms = stream.thresholds.edge_ms
    tolerance_ms = edge_ms + max(edge_ms, stream.longest_chunk_ms)
    last_ms = min(utterance.end_ms, stream.end_ms) if stream.end else utterance.end_ms
    if not stream.has_pts:
        spans = [(utterance.start_ms, utterance.sent_at_last_sentence_ms)]
    elif utterance.span:
        edges = ((sentence.start_ms, sentence.end_ms) for sentence in utterance.sentences)
        spans = [(min(pair), max(pair)) for pair in edges]  # an inverted span has its own rule
    else:
        return None  # pts.overlaps-speech reports it
    covered_ms = utterance.start_ms
    for start_ms, end_ms in sorted([*spans, *stream.gaps, (last_ms, last_ms)]):
        if min(start_ms, last_ms) - covered_ms > tolerance_ms:
            return covered_ms, min(start_ms, last_ms)
        covered_ms = max(covered_ms, end_ms)
    return None


class TranslateRule(Rule[TranslateStreamState]):
    """Base class for TranslateStream rules.

    By default a rule applies only to streams whose requests conform to the specification. A
    subclass may set `anomalies` to apply to streams with those input anomalies instead.
    """

    anomalies: ClassVar[tuple[InputAnomaly | None, ...]] = (None,)

    @property
    def is_applicable(self) -> bool:
        stream = self.stream
        return stream.anomaly in self.anomalies and (
            stream.closed is None or not stream.is_rejected_for_capacity
        )


class StreamSucceedsRule(TranslateRule):
    """Requires that a stream that meets a condition gets sentences and closes normally."""

    condition: ClassVar[str]  # the condition, as a phrase for the Expected text
    _has_sentence = False

    def is_condition_met(self) -> bool:
        return True

    def is_relevant_segment(self, segment: AlignedSegment) -> bool:
        return True

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if self.is_condition_met() and self.is_relevant_segment(segment):
            if segment.sentences:
                self._has_sentence = True
            if omission := describe_missing_sentence(self.stream, segment):
                self.fail(
                    f"a sentence for the speech {segment} {self.condition}",
                    omission,
                    symptom=MISSING_OUTPUT,
                )

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if not self.is_condition_met():
            return
        error_after_end = stream.end and closed.by == "server" and not stream.is_closed_after_end
        if stream.is_closed_unexpectedly or (error_after_end and not stream.sentences):
            self.fail(
                f"the call to continue without an error {self.condition}",
                stream.describe_close(),
                symptom=get_close_symptom(closed),
            )
        elif self._has_sentence and stream.is_closed_after_end and not self.symptoms:
            self.record_pass()


class RejectionRule(TranslateRule):
    """Requires that the input anomaly ends the call with the status `code` within refusal_s."""

    code: ClassVar[str]
    unusual_only = True

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if closed.by == "client" or not self.is_applicable:
            return
        timeout_s, elapsed_s = self.stream.thresholds.refusal_s, closed.at - self.stream.anomaly_at
        self.expect(
            closed.by == "server" and closed.code == self.code and elapsed_s <= timeout_s,
            f"status {self.code} within {timeout_s:g} s (bounds.refusal_s)",
            f"{closed} after {elapsed_s:.2f} s",
        )


class FeatureAcceptedRule(StreamSucceedsRule):
    feature: ClassVar[OptionalFeature]
    unusual_only = True

    def is_condition_met(self) -> bool:
        return self.feature in self.stream.features


@lru_cache(1024)
def _compile_keyword(alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, alternatives.casefold().split("|"))))


def count_keyword_matches(keywords: Iterable[str], translation: str) -> int:
    text = translation[:MAX_EVALUATED_CHARACTERS].casefold()
    return sum(_compile_keyword(keyword).search(text) is not None for keyword in keywords)


def find_foreign_clip(
    stream: TranslateStreamState, source: str | None, translation: str = ""
) -> str | None:
    """Return a bundled clip that the text matches and that this stream has not sent, if any."""
    sent_clips = stream.speech.clips
    if source is None:
        language = get_base_language(stream.config.target) if stream.config else ""
        for name, clip in clips().items():
            match_count = count_keyword_matches(clip.keywords.get(language, ()), translation)
            if match_count >= MIN_DISTINCTIVE_WORDS and name not in sent_clips:
                return name
        return None
    return find_unsent_clip(
        split_words(source), sent_clips, (utterance.content for utterance in stream.speech.recent)
    )


def is_foreign_clip_translation(
    stream: TranslateStreamState, name: str, target: str, text: str
) -> bool:
    """Whether `text` has two or more keywords of clip `name` that the stream's own clips lack."""
    sent_clips = stream.speech.clips
    # A user's recording has no reference translation, so any keyword could be correct for it.
    if name in sent_clips or not sent_clips <= clips().keys():
        return False
    language = get_base_language(target)
    sent_text = " ".join(
        clips()[clip].text + clips()[clip].translations.get(language, "") for clip in sent_clips
    )
    keywords = clips()[name].keywords.get(language, ())
    distinctive = (word for word in keywords if not count_keyword_matches([word], sent_text))
    return count_keyword_matches(distinctive, text) >= 2


def is_in_script_of(language: str, text: str) -> bool:
    """Whether `text` has a letter of the script of `language`. True if the script is unknown."""
    letter = _LETTERS.get(language)
    return letter is None or letter.search(text, 0, 200) is not None


def detect_language(arrival: Arrival) -> str | None:
    """Return "en", "ja" or "de" if the translation is clearly in that language, else None."""
    translation = arrival.sentence.translation
    reference_words = {word for utterance_state in arrival.spoken for word in utterance_state.words}
    translated_words = split_words(translation)
    is_long_enough = len(translated_words) >= MIN_DISTINCTIVE_WORDS
    if is_long_enough and sum(word in reference_words for word in translated_words) > 0.8 * len(
        translated_words
    ):
        return "en"
    if _KANA.search(translation, 0, 200):
        return "ja"
    if _GERMAN.isdisjoint(translated_words):
        return None
    names = [utterance_state.utterance.clip for utterance_state in arrival.spoken]
    sent_clips = [clips()[name] for name in names if name in clips()]
    keywords = [keyword for clip in sent_clips for keyword in clip.keywords.get("de", ())]
    return "de" if count_keyword_matches(keywords, translation) >= 2 else None
