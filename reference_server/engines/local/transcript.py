"""Confirms the words of an utterance by comparing successive decodes."""

from dataclasses import replace

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.engines.local.utterances import PAUSE, Utterance
from reference_server.engines.local.window import DecodedWord, Decoding, UtteranceTail, Window

_LIVE_INTERVAL = SAMPLE_RATE
_TRIM_AFTER = 6 * SAMPLE_RATE
_MAX_WINDOW = 12 * SAMPLE_RATE
_UNSTABLE_TAIL = 3 * SAMPLE_RATE // 2  # of a window that ends during speech
_CONTEXT_WORDS = 3  # confirmed words retained, so that trimming never clips a new word
_MAX_CONTEXT = 7 * SAMPLE_RATE // 2
_TYPICAL_WORD, _MAX_WORD = SAMPLE_RATE // 2, 2 * SAMPLE_RATE
_SHORT = 3 * SAMPLE_RATE // 2  # maximum length of a short utterance, and of the gap before it
_MAX_NON_SPEECH = SAMPLE_RATE * 300 // 1000  # longer audio between pauses must yield a word


class Transcript:
    """A word is confirmed when two consecutive decodes agree on it and on the next word.

    Confirmed words are the decoder's forced prefix, which prevents duplicates. Whisper may skip
    one of several phrases, so a window never extends past the next pause. At a pause the phrase
    is confirmed, except for its last word, whose punctuation depends on the next phrase.
    """

    def __init__(self, utterance: Utterance, previous: UtteranceTail | None) -> None:
        self.utterance = utterance
        self.hypothesis: list[DecodedWord] = []
        self.language = ""  # fixed by the first confirmed word
        self.confirmed_to = self.decoded_to = utterance.speech_start
        is_near = previous and utterance.speech_start - previous.end <= _SHORT
        self._previous = previous if is_near else None
        self._context: list[DecodedWord] = []
        self._phrase_start = utterance.speech_start
        self._carried: DecodedWord | None = None  # last word of the previous phrase
        self._decoded_pause = -1  # speech_end up to which the hypothesis is complete

    @property
    def urgent(self) -> bool:
        """Whether the next decode is required even if no thread is idle."""
        utterance = self.utterance
        return utterance.closed or utterance.speech_end - utterance.start > _MAX_WINDOW

    @property
    def is_due(self) -> bool:
        utterance = self.utterance
        if self._decoded_pause == utterance.speech_end or not utterance.is_speech:
            return False
        # Decode at the start of a pause, so that the result is ready when the utterance ends.
        return self.urgent or self._is_paused or utterance.end - self.decoded_to >= _LIVE_INTERVAL

    @property
    def _next_pause(self) -> tuple[int, int] | None:
        return next((p for p in self.utterance.pauses if p[1] > self._phrase_start), None)

    @property
    def _is_paused(self) -> bool:
        utterance = self.utterance
        silence = utterance.end - utterance.speech_end
        return utterance.closed or silence >= PAUSE or self._next_pause is not None

    def get_window(self) -> Window:
        utterance, pause = self.utterance, self._next_pause
        end = pause[0] if pause else utterance.speech_end
        if is_truncated := end - utterance.start > _MAX_WINDOW:
            end = utterance.start + _MAX_WINDOW
        ends_in_pause = self._is_paused and not is_truncated
        short = ends_in_pause and not self._context and end - utterance.speech_start <= _SHORT
        return Window(
            utterance.start,
            utterance.audio[: end - utterance.start + (0 if is_truncated else PAUSE)],
            _get_tokens(self._context),
            (min(self.confirmed_to, end), end),
            [pause for pause in utterance.pauses if pause[1] < end],
            is_truncated,
            ends_in_pause,
            self._previous if short else None,
        )

    def advance(self, window: Window, decoding: Decoding) -> list[DecodedWord]:
        """Apply the decoding of `window`, and return the newly confirmed words."""
        words = decoding.words
        if self._carried:
            is_missing = not words or _normalise(words[0]) != _normalise(self._carried)
            has_speech = window.speech[1] - self._phrase_start > _MAX_NON_SPEECH * (
                1 if window.ends_in_pause else 2
            )
            if is_missing or (has_speech and len(words) == 1):
                return self._restart_at(self._phrase_start, [self._carried])
            if self._carried.is_sentence_end and len(words) > 1 and words[1].text[0].isupper():
                words[0] = replace(words[0], text=self._carried.text, tokens=self._carried.tokens)
        # If Whisper stops early, its last word spans the remaining audio.
        if words and words[-1].end - words[-1].start > _MAX_WORD:
            last = replace(words[-1], end=words[-1].start + _TYPICAL_WORD)
            return self._restart_at(last.end, [*words[:-1], last])
        if window.prefix and not words and window.speech[1] - self.confirmed_to > _MAX_NON_SPEECH:
            return self._restart_at(self.confirmed_to, [])
        self.decoded_to = window.start + len(window.audio)
        self._decoded_pause = window.speech[1] if window.ends_in_pause else -1
        if window.is_truncated:
            stable_count = sum(word.end <= self.decoded_to - _UNSTABLE_TAIL for word in words)
        else:
            stable_count = max(_count_common_prefix(self.hypothesis, words) - 1, 0)
        self.hypothesis = words
        confirmed = self._confirm(stable_count)
        if confirmed:
            self.language = decoding.language
        if len(window.audio) > _TRIM_AFTER:
            self._trim()
        if window.is_truncated and self.utterance.start < window.start + _MAX_WINDOW // 4:
            # Discard audio that yields no words, such as music.
            resume = max(self.confirmed_to, self.decoded_to - 2 * _UNSTABLE_TAIL)
            return self._restart_at(resume, confirmed)
        return confirmed

    def skip_pause(self) -> list[DecodedWord] | None:
        """If the current phrase is decoded, start the next one and return the confirmed words."""
        pause = self._next_pause
        if pause is None or pause[0] != self._decoded_pause:
            return None
        self._phrase_start, self._previous = pause[1], None
        if not self.hypothesis:
            return self._restart_at(pause[1], [])
        confirmed = self._confirm(len(self.hypothesis) - 1)
        self._carried = self.hypothesis[0]
        self._trim()
        return confirmed

    def get_tail(self) -> UtteranceTail | None:
        words, utterance = (self._context + self.hypothesis)[-_CONTEXT_WORDS:], self.utterance
        if not words or not utterance.ended_by_pause:
            return None
        audio = utterance.audio[max(words[0].start - utterance.start, 0) :]
        return UtteranceTail(audio, _get_tokens(words), words[-1].end)

    def _confirm(self, count: int) -> list[DecodedWord]:
        confirmed, self.hypothesis = self.hypothesis[:count], self.hypothesis[count:]
        if confirmed:
            self.confirmed_to, self._carried = confirmed[-1].end, None
            self._context += confirmed
        return confirmed

    def _trim(self) -> None:
        """Retain a short sentence in full, because Whisper rarely punctuates a fragment."""
        context = self._context
        first = max((i for i, word in enumerate(context, 1) if word.is_sentence_end), default=0)
        if first == len(context) or self.confirmed_to - context[first].start > _MAX_CONTEXT:
            first = len(context)
        if (first := min(first, len(context) - _CONTEXT_WORDS)) > 0:
            del context[:first]
            self.utterance.discard_before(context[0].start)

    def _restart_at(self, position: int, confirmed: list[DecodedWord]) -> list[DecodedWord]:
        """Discard the context, and decode the audio after `position` without a prefix."""
        self._context, self.hypothesis, self._carried, self._decoded_pause = [], [], None, -1
        in_pause = position == self._phrase_start
        self.confirmed_to = max(self.confirmed_to, position)
        self.utterance.discard_before(position - PAUSE if in_pause else position)
        return confirmed


def _get_tokens(words: list[DecodedWord]) -> list[int]:
    return [token for word in words for token in word.tokens]


def _normalise(word: DecodedWord) -> str:
    return "".join(filter(str.isalnum, word.text.lower()))


def _count_common_prefix(old: list[DecodedWord], new: list[DecodedWord]) -> int:
    """Count the common leading words. The last one may differ in punctuation."""
    for count, (a, b) in enumerate(zip(old, new, strict=False)):
        if a.text != b.text:
            return count + (_normalise(a) == _normalise(b))
    return min(len(old), len(new))
