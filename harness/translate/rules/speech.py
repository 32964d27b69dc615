"""Rules that require real recognition and translation.

Models make errors, so most of these rules limit a failure rate instead of single utterances.
"""

import re
from collections.abc import Sequence

from harness.audio.text_metrics import (
    MAX_EVALUATED_CHARACTERS,
    MAX_WORD_ERROR_RATE,
    MIN_WORDS_FOR_ERROR_RATE,
    count_word_errors,
    extract_letters,
    format_quoted,
    get_base_language,
    get_content_words,
    has_similar_word,
    is_recognised,
)
from harness.core.events import Closed
from harness.core.rules import AggregateViolation, Counts, FailureRateRule, on
from harness.translate.alignment import SPEECH_END_PAUSE_MS, AlignedSegment, Arrival, UtteranceState
from harness.translate.messages import LiveDetails, Partial
from harness.translate.rules.base import (
    TranslateRule,
    count_keyword_matches,
    detect_language,
    find_foreign_clip,
    is_in_script_of,
)
from harness.translate.state import LiveChange, TranslateStreamState

NO_SOURCE_TEXT = (
    "the target's sentences have no source_text; "
    "if the field has another name, add it to [rename] in the target file"
)
NO_REFERENCE = "reference translations exist for tgt_lang ja and de only; select one with --pair"
_TRANSLATION_RULES = ("speech.translation-matches", "speech.plausible-translation")
MAX_FAILED_STREAM_RATE = 0.01
MIN_LENGTH_RATIO, MAX_LENGTH_RATIO = 0.3, 2.5  # translation length / reference length
TRUNCATED_RATIO, MIN_TRUNCATION_WORD_COUNT = 0.65, 8
# Extra length allowed per split, because each fragment is translated as a complete sentence.
FRAGMENT_CHARACTERS = 25
_DECODER_TOKEN = re.compile(r"\ufffd|\u2581|<\|[^<>|]{0,40}\|>|</?s>|<unk>|<pad>|\[BLANK_AUDIO\]")
_LOOP = re.compile(r"(\D{2,40}?)\1{3}")

# A UTF-8 continuation byte, decoded as Latin-1 or as Windows-1252.
_CONTINUATION = f"[\x80-\xbf{bytes(range(0x80, 0xA0)).decode('cp1252', 'ignore')}]"
# Each alternative starts with a literal, so the regex engine can skip to candidate characters.
_MARKUP_OR_MOJIBAKE = re.compile(
    "|".join(
        (
            r"</?[A-Za-z][\w:-]{0,30}(?: [\w-]{1,30}=[^<>]{0,80})? ?/?>",
            r"&(?:[A-Za-z]{2,8}|#\d{2,6}|#[xX][\da-fA-F]{2,5});",
            r"```",
            r"\\u[\da-fA-F]{4}",
            # After a capital, Ã and Â are letters of a Portuguese or French word.
            f"Ã(?<![A-Z]Ã){_CONTINUATION}",
            f"Â(?<![A-Z]Â){_CONTINUATION}",
            "â[\x80€]",
            "ã[\x80-\x83€\u201aƒ]",
            *(f"{lead}{_CONTINUATION}[ÎÏÐÑØÙ]{_CONTINUATION}" for lead in "ÎÐØ"),
        )
    )
)
_TRANSLATION_NOUN = "translat|übersetz|traduc|traduz|翻訳|翻译|訳文|語訳|번역|перевод"
_PREAMBLE = re.compile(
    rf"[^:：]{{0,60}}?(?:{_TRANSLATION_NOUN})[^:：]{{0,40}}[:：]"
    r"|\W*(?:german|deutsch|japanese|日本語|output|assistant)\W{0,3}[:：]",
    re.IGNORECASE,
)
_MENTIONS_TRANSLATION = re.compile(f"{_TRANSLATION_NOUN}|interpret|:", re.IGNORECASE)


class _SpeechFailureRateRule(TranslateRule, FailureRateRule[TranslateStreamState]):
    pass


class _PerStreamFailureRateRule(_SpeechFailureRateRule):
    """Also limits the rate of streams on which every trial, of two or more, failed.

    One such stream among a suite's few dozen is a fault. One among thousands under load is not.
    """

    tolerated_failure_rate = 0.25

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        counts = self.counts or {}
        if (trials := counts.get("trials:overall", 0)) >= 2:
            self.count("streams")
            if counts.get("misses:overall") == trials:
                self.count("failed-streams")

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        failed_count, stream_count = counts.get("failed-streams", 0), counts.get("streams", 0)
        if failed_count > stream_count * MAX_FAILED_STREAM_RATE:
            return AggregateViolation(
                f"at most {MAX_FAILED_STREAM_RATE:.0%} of streams with every utterance wrong",
                f"every utterance was wrong on {failed_count:.0f} of {stream_count:.0f} streams "
                f"({failed_count / stream_count:.1%})",
            )
        return super().find_aggregate_violation(counts)


def _can_evaluate(segment: AlignedSegment) -> bool:
    return (
        segment.is_known_speech
        and segment.utterances[0].requires_sentence
        and not segment.utterances[-1].after_end
    )


def _format_recognised_words(segment: AlignedSegment) -> str:
    return f"source_text {format_quoted(' '.join(segment.recognised_words or ()))}"


class WordsMatch(_PerStreamFailureRateRule):
    """A sentence's source_text matches the words that were spoken."""

    id = "speech.words-match"
    level = "must"
    explains = (
        "speech.error-rate",
        "speech.first-words-kept",
        "speech.last-words-at-flush",
        "speech.end-keeps-last-words",
        *_TRANSLATION_RULES,
    )
    optional = NO_SOURCE_TEXT

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if segment.recognised_words is not None and _can_evaluate(segment):
            self.record_trial(
                is_recognised(segment.reference_words, segment.recognised_words),
                lambda: f"source_text that matches the speech {segment}",
                lambda: _format_recognised_words(segment),
            )


class TargetLanguage(_PerStreamFailureRateRule):
    """translated_text is in the language given by tgt_lang."""

    id = "speech.target-language"
    level = "must"
    explains = _TRANSLATION_RULES

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        sentence, config = arrival.sentence, self.stream.config
        if config is None or sentence.failed:
            return
        if (
            any(utterance.requires_sentence for utterance in arrival.spoken)
            and len(arrival.words) != 1
        ):
            target = get_base_language(config.target)
            self.record_trial(
                is_in_script_of(target, sentence.translation)
                and detect_language(arrival) in (None, target),
                lambda: f"translated_text in the language {config.target} (tgt_lang)",
                sentence,
            )


class TranslationMatches(_PerStreamFailureRateRule):
    """translated_text contains at least one keyword of the reference translation."""

    id = "speech.translation-matches"
    level = "must"
    explains = ("speech.plausible-translation",)
    optional = NO_REFERENCE

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        keywords = [
            word
            for utterance_state in segment.utterances
            for word in utterance_state.utterance.keywords
        ]
        if keywords and segment.translation and _can_evaluate(segment):
            self.record_trial(
                count_keyword_matches(keywords, segment.translation),
                lambda: f"a translation of {segment} with one of: {', '.join(keywords[:6])}",
                lambda: f"translated_text {format_quoted(segment.translation)}",
            )


class NoForeignWords(TranslateRule):
    """A sentence does not contain the words of a clip that its stream did not send."""

    id = "speech.no-foreign-words"
    level = "must"
    optional = "requires sentences with source_text, or tgt_lang ja or de"

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        sentence = arrival.sentence
        latest = self.stream.speech.latest
        can_identify_clip = (
            sentence.source is not None or latest is None or latest.utterance.keywords
        )
        if self.stream.speech.is_known_speech and can_identify_clip:
            clip = find_foreign_clip(self.stream, sentence.source, sentence.translation)
            if clip is None:
                self.record_pass()
            else:
                self.fail(
                    "text from this stream's audio only",
                    f"{sentence} has the words of clip {clip}, which this stream did not send",
                )


class EndKeepsLastWords(TranslateRule):
    """An end sent immediately after speech does not drop the last word.

    This is evaluated over several clips whose last word was recognised when silence followed it.
    """

    id = "speech.end-keeps-last-words"
    level = "must"
    optional = NO_SOURCE_TEXT

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        last = segment.utterances[-1]
        if segment.recognised_words is None or not (last.utterance.clip and _can_evaluate(segment)):
            return
        self.record_pass()
        has_last_word = _has_last_word(segment)
        if last.followed_by == "end" and last.pause_after_ms < SPEECH_END_PAUSE_MS:
            self.count(f"{'kept' if has_last_word else 'lost'}:{last.utterance.clip}")
            if not has_last_word:
                self.record_suspected_violation(
                    f"source_text with the last word of {segment}",
                    _format_recognised_words(segment),
                )
        elif has_last_word:
            self.count(f"control:{last.utterance.clip}")

    @classmethod
    def _get_losses_by_clip(cls, counts: Counts) -> dict[str, bool]:
        """Map each clip with a control trial to whether end usually dropped its last word."""
        controls = [key.partition(":")[2] for key in counts if key.startswith("control:")]
        return {
            clip: counts.get(f"lost:{clip}", 0) > counts.get(f"kept:{clip}", 0)
            for clip in controls
            if f"lost:{clip}" in counts or f"kept:{clip}" in counts
        }

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        return len(cls._get_losses_by_clip(counts)) >= 2

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        clips = cls._get_losses_by_clip(counts)
        affected_clips = sorted(clip for clip, is_affected in clips.items() if is_affected)
        if len(affected_clips) < max(2, len(clips) / 2):
            return None
        return AggregateViolation(
            "the last word in source_text when end immediately follows it",
            f"it was missing for {len(affected_clips)} of {len(clips)} clips "
            f"({', '.join(affected_clips)}), but was recognised in each when silence followed",
        )


def _has_last_word(segment: AlignedSegment) -> bool:
    return has_similar_word(segment.reference_words[-1], (segment.recognised_words or [])[-3:])


class ErrorRate(TranslateRule):
    """A stream's word error rate on clean speech is at most 30%."""

    id = "speech.error-rate"
    level = "should"
    optional = NO_SOURCE_TEXT
    _error_count = _word_count = 0

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if segment.recognised_words is not None and _can_evaluate(segment):
            self._error_count += count_word_errors(
                segment.reference_words, segment.recognised_words
            )
            self._word_count += len(segment.reference_words)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        if self._word_count >= MIN_WORDS_FOR_ERROR_RATE:
            errors, word_count = self._error_count, self._word_count
            self.expect(
                errors <= MAX_WORD_ERROR_RATE * word_count,
                lambda: f"a word error rate of at most {MAX_WORD_ERROR_RATE:.0%} in source_text",
                lambda: f"{errors / word_count:.0%} ({errors} errors in {word_count} words)",
            )


class FirstWordsKept(_SpeechFailureRateRule):
    """source_text includes the first content word of an utterance, also after a pause."""

    id = "speech.first-words-kept"
    level = "should"
    optional = NO_SOURCE_TEXT
    tolerated_failure_rate = 0.25

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        first = segment.utterances[0]
        if segment.recognised_words is not None and _can_evaluate(segment) and first.content:
            word = next(word for word in first.words if word in first.content)
            if first.pause_before_ms is None:
                condition = "first utterance of a stream"
            elif first.pause_before_ms >= 1000:
                condition = "after a pause of 1 s or more"
            else:
                condition = "after a pause of less than 1 s"
            self.record_trial(
                has_similar_word(word, segment.recognised_words),
                lambda: f"source_text with the word '{word}' of {segment}",
                lambda: _format_recognised_words(segment),
                condition,
            )


class LastWordsAtFlush(_SpeechFailureRateRule):
    """A flush does not drop the last word of the speech before it."""

    id = "speech.last-words-at-flush"
    level = "should"
    optional = NO_SOURCE_TEXT
    tolerated_failure_rate = 0.25

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        last = segment.utterances[-1]
        if (
            segment.recognised_words is not None
            and last.followed_by == "flush"
            and _can_evaluate(segment)
        ):
            has_pause = last.pause_after_ms >= SPEECH_END_PAUSE_MS
            self.record_trial(
                _has_last_word(segment),
                lambda: f"source_text with the last word of {segment}",
                lambda: _format_recognised_words(segment),
                "flush after a pause" if has_pause else "flush with no pause",
            )


class NoLoops(TranslateRule):
    """Text contains no repetition loop, and a sentence does not repeat the last word of the
    previous sentence.
    """

    id = "speech.no-loops"
    level = "should"

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        first, speech = arrival.words[:1], self.stream.speech
        is_repeated = (
            first == arrival.words_before[-1:]
            and get_content_words(first)
            and speech.is_known_speech
        )
        if (
            is_repeated
            and speech.count_occurrences(first)
            and not speech.count_occurrences(first * 2)
        ):
            self.fail(
                f"'{first[0]}' only once, at the end of the previous sentence",
                f"{arrival.sentence} starts with it again",
            )

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if not (segment.sentences and _can_evaluate(segment)):
            return
        repeat = _find_immediate_repeat(segment.recognised_words or ())
        if repeat and not _find_immediate_repeat(segment.reference_words):
            self.fail(
                f"each word of {segment} once",
                f"'{repeat}' twice in {_format_recognised_words(segment)}",
            )
        elif any(
            _LOOP.search(extract_letters(sentence.translation[:400]))
            for sentence in segment.sentences
        ):
            self.fail(
                "translated_text with no phrase four or more times in a row",
                format_quoted(segment.translation),
            )
        else:
            self.record_pass()


def _find_immediate_repeat(words: Sequence[str]) -> str | None:
    if len(set(words)) < len(words):
        for size in (1, 2, 3, 4):
            for start in range(len(words) - 2 * size + 1):
                middle = start + size
                if words[start] == words[middle] and (
                    words[start:middle] == words[middle : middle + size]
                ):
                    return " ".join(words[start:middle])
    return None


class CleanText(TranslateRule):
    """No text contains U+FFFD or a decoder's special tokens, and no translation contains markup,
    HTML entities, mojibake or a preamble such as "Translation:".
    """

    id = "speech.clean-text"
    level = "should"

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        sentence = arrival.sentence
        self._scan_for_tokens(f"{sentence.source or ''} {sentence.translation} {sentence.emotion}")
        spoken_text = sentence.source or " ".join(
            utterance_state.utterance.text for utterance_state in arrival.spoken
        )
        self._scan_translation(sentence.translation, spoken_text.strip())
        self.record_pass()

    @on(LiveDetails)
    def on_details(self, details: LiveDetails) -> None:
        translations = " ".join(details.translations)
        self._scan_for_tokens(f"{translations} {details.buffer_translation}")
        self._scan_translation(translations, None)

    def _scan_translation(self, translation: str, source_text: str | None) -> None:
        if artifact := find_artifact(translation, source_text):
            self.fail(
                "a translation with no markup, mojibake or preamble",
                f"{artifact!r} in {format_quoted(translation)}",
            )

    @on(Partial)
    def on_partial(self, partial: Partial) -> None:
        self._scan_for_tokens(partial.text)

    @on(LiveChange)
    def on_live(self, change: LiveChange) -> None:
        buffer = self.stream.buffer
        self._scan_for_tokens(change.after[-1] + buffer if change.after else buffer)

    def _scan_for_tokens(self, text: str) -> None:
        # This runs on every live update, and `in` is much faster than a regex search.
        may_have_token = "<" in text or "[" in text or "\ufffd" in text or "\u2581" in text
        if may_have_token and (artifact := _DECODER_TOKEN.search(text[-MAX_EVALUATED_CHARACTERS:])):
            self.fail(
                "text with no U+FFFD or decoder token",
                f"{artifact[0]!r} in {format_quoted(text.strip())}",
            )


class PlausibleTranslation(TranslateRule):
    """translated_text has about the length of the reference translation, and a question is
    translated as a question.
    """

    id = "speech.plausible-translation"
    level = "should"
    optional = NO_REFERENCE

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        reference = " ".join(
            utterance_state.utterance.reference for utterance_state in segment.utterances
        ).strip()
        if not (reference and segment.translation and _can_evaluate(segment)):
            return
        split_count = len(segment.sentences) - 1
        max_length = MAX_LENGTH_RATIO * len(reference) + FRAGMENT_CHARACTERS * split_count
        is_question = segment.utterances[-1].utterance.text.endswith("?")
        self.expect(
            MIN_LENGTH_RATIO * len(reference) <= len(segment.translation) <= max_length
            and not _is_truncated(segment, reference)
            and (not is_question or re.search(r"[?？]|[かの]\W*$|ですか", segment.translation)),
            lambda: (
                f"a complete {'question' if is_question else 'translation'} of similar length to "
                f"the reference {format_quoted(reference)} (length {len(reference)})"
            ),
            lambda: f"{format_quoted(segment.translation)} (length {len(segment.translation)})",
        )


def _is_truncated(segment: AlignedSegment, reference: str) -> bool:
    """Whether the translation of a long segment is both short and missing keywords."""
    word_count = len(segment.reference_words)
    if word_count < MIN_TRUNCATION_WORD_COUNT:
        return False
    # Words that the recogniser lost are not the translator's omission.
    recognised_ratio = min(len(segment.recognised_words or segment.reference_words) / word_count, 1)
    if len(segment.translation) >= TRUNCATED_RATIO * recognised_ratio * len(reference):
        return False
    keywords = [
        keyword
        for utterance_state in segment.utterances
        for keyword in utterance_state.utterance.keywords
    ]
    return count_keyword_matches(keywords, segment.translation) < len(keywords)


class StableSpeakers(TranslateRule):
    """With enable_diarization, one voice always gets the same speaker_id. All voices may share one
    speaker_id.
    """

    id = "speech.stable-speakers"
    level = "should"
    optional = "requires enable_diarization, sentences with speaker_id, and a repeated voice"
    unusual_only = True
    _labels: dict[str, str] | None = None

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        config, label = self.stream.config, arrival.sentence.speaker
        if config is None or not config.diarization or label is None:
            return
        if voice := _get_single_voice(arrival.spoken) if len(arrival.words) != 1 else None:
            if self._labels is None:
                self._labels = {}
            first_label = self._labels.get(voice)
            if first_label is None:
                self._labels[voice] = label
            else:
                self.expect(
                    label == first_label,
                    lambda: f"speaker_id {format_quoted(first_label)}, as before for voice {voice}",
                    lambda: f"speaker_id {format_quoted(label)}",
                )


def _get_single_voice(utterances: Sequence[UtteranceState]) -> str | None:
    voices = {utterance_state.utterance.voice for utterance_state in utterances}
    is_substantial = all(utterance_state.requires_sentence for utterance_state in utterances)
    return voices.pop() if len(voices) == 1 and is_substantial else None


def find_artifact(translation: str, source_text: str | None) -> str | None:
    """Return the first markup, mojibake or preamble in `translation`.

    A speaker may talk about translation, so a preamble counts only if `source_text` is known and
    does not mention translation.
    """
    if match := _MARKUP_OR_MOJIBAKE.search(translation, 0, MAX_EVALUATED_CHARACTERS):
        return match[0]
    has_colon = ":" in translation or "：" in translation
    if has_colon and source_text and not _MENTIONS_TRANSLATION.search(source_text):
        match = _PREAMBLE.match(translation)
    return match[0] if match else None
