"""The live transcript of one stream."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.messages import Message, pb
from reference_server.pipeline.segments import join_words
from reference_server.recogniser import Word

MAX_ROWS = 20  # older rows are dropped, which bounds the size of a snapshot


class LiveView:
    """Committed rows, then a trailing row of the confirmed words not yet sent in a sentence.

    The trailing row only grows or commits, as the specification requires: confirm() appends to
    it, and commit() removes a prefix.
    """

    def __init__(self, diarize: bool) -> None:
        self.hypothesis = ""
        self.backlog = 0  # samples not yet processed by the recogniser
        self.unconfirmed = 0  # samples after the recogniser's watermark
        self.uncommitted: list[Word] = []
        self._diarize = diarize
        self._rows: deque[dict[str, Any]] = deque(maxlen=MAX_ROWS)
        self._committed = pb.TranslateStreamResponse()

    def confirm(self, word: Word) -> None:
        self.uncommitted.append(word)

    def commit(self, words: Sequence[Word], translation: str) -> None:
        del self.uncommitted[: len(words)]
        self._rows.append(_build_row(words, translation))
        # Rebuild the message: protobuf frees arena memory only when the root message is freed.
        self._committed = pb.TranslateStreamResponse(live={"lines": self._rows})

    def build_snapshot(self, partial_translation: str) -> Message:
        response = pb.TranslateStreamResponse()
        response.CopyFrom(self._committed)
        live = response.live
        if self.uncommitted:
            live.lines.add(**_build_row(self.uncommitted, ""))
        has_speech = self.uncommitted or self.hypothesis
        live.status = "active_transcription" if has_speech else "no_audio_detected"
        live.buffer_transcription = self.hypothesis
        live.buffer_translation = partial_translation
        live.speculative = bool(self.hypothesis or partial_translation)
        live.remaining_time_transcription = self.backlog / SAMPLE_RATE
        if self._diarize:
            live.buffer_diarization = self.hypothesis  # speakers are assigned on confirmation
            live.remaining_time_diarization = self.unconfirmed / SAMPLE_RATE
        return response


def _build_row(words: Sequence[Word], translation: str) -> dict[str, Any]:
    first = words[0]
    return {
        "speaker": first.speaker,
        "text": join_words(words),
        "translation": translation,
        "speaker_gender": first.gender,
        # Seconds from the start of the audio: float32 cannot represent an epoch PTS.
        "start": first.start / SAMPLE_RATE,
        "end": words[-1].end / SAMPLE_RATE,
        "detected_language": first.language,
    }
