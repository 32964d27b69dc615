"""The pending responses of one stream."""

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from functools import partial

from reference_server.hedge import Chain, HedgeResult
from reference_server.limits import MAX_UNSENT_SENTENCES
from reference_server.messages import Message, pb
from reference_server.pipeline.live import LiveView
from reference_server.pipeline.segments import join_words
from reference_server.profiles.profile import Profile
from reference_server.recogniser import Word
from reference_server.translator import Request


@dataclass(slots=True)
class _Sentence:
    words: list[Word]
    pts: tuple[int, int]
    task: asyncio.Task[HedgeResult] = field(init=False)
    partial_text: str = ""
    has_unsent_partial: bool = False


class ResponseQueue:
    """Sentences are translated concurrently and sent in source order.

    Partials and live updates are built at send time, not queued. A client that does not read
    therefore uses memory for at most MAX_UNSENT_SENTENCES before backpressure applies.
    """

    def __init__(self, chain: Chain, profile: Profile, target: str, view: LiveView) -> None:
        self._chain = chain
        self._profile = profile
        self._target = target
        self._view = view
        self._sentences: deque[_Sentence] = deque()
        self._live_due = False
        self._live_stale = False
        self._finishing = False
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._has_capacity = asyncio.Event()
        # A recogniser may call from a shared task; translations must log this session_id.
        self._context = contextvars.copy_context()

    def add_sentence(self, words: list[Word], pts: tuple[int, int]) -> None:
        sentence = _Sentence(words, pts)
        request = Request(join_words(words), words[0].language, self._target, self._profile.prompt)
        translation = self._chain.translate(
            request, self._profile.hedge_delay_s, partial(self._on_partial, sentence)
        )
        sentence.task = asyncio.create_task(translation, context=self._context.copy())
        sentence.task.add_done_callback(lambda _: self._changed.set())
        self._sentences.append(sentence)

    def request_live_update(self, is_receiving_audio: bool) -> None:
        """Schedule a live update unless the stream is idle."""
        if is_receiving_audio or self._sentences or self._live_stale:
            self._live_due = True
            self._changed.set()

    @property
    def is_full(self) -> bool:
        return len(self._sentences) >= MAX_UNSENT_SENTENCES

    async def wait_for_capacity(self) -> None:
        while self.is_full:
            self._has_capacity.clear()
            await self._has_capacity.wait()

    def finish(self, error: Exception | None = None) -> None:
        """End the call after the queued sentences are sent. Later calls have no effect."""
        if not self._finishing:
            self._finishing, self._error = True, error
            self._changed.set()

    def close(self) -> None:
        while self._sentences:
            self._sentences.pop().task.cancel()

    async def iter_responses(self) -> AsyncGenerator[Message]:
        while True:
            first = self._sentences[0] if self._sentences else None
            if first and first.task.done():
                yield self._commit(self._sentences.popleft())
            elif first and first.has_unsent_partial:
                first.has_unsent_partial = False
                fields = {"text": first.partial_text, "speaker_id": first.words[0].speaker}
                yield pb.TranslateStreamResponse(partial=fields)
            elif self._live_due or (self._live_stale and self._finishing and not first):
                self._live_due = self._live_stale = False
                yield self._view.build_snapshot(first.partial_text if first else "")
            elif self._finishing and not first:
                if self._error:
                    raise self._error
                return
            else:
                self._changed.clear()
                await self._changed.wait()

    def _on_partial(self, sentence: _Sentence, text: str) -> None:
        if text and text != sentence.partial_text:
            sentence.partial_text, sentence.has_unsent_partial = text, True
            self._changed.set()

    def _commit(self, sentence: _Sentence) -> Message:
        result, first = sentence.task.result(), sentence.words[0]
        self._view.commit(sentence.words, result.translation.text)
        self._live_stale = True
        self._has_capacity.set()
        return pb.TranslateStreamResponse(
            sentence=pb.TranslatedSentence(
                source_text=join_words(sentence.words),
                translated_text=result.translation.text,
                speaker_id=first.speaker,
                speaker_gender=first.gender,
                emotion_instruction=result.translation.emotion_instruction,
                translation_status=result.status,
                src_pts_start_ms=sentence.pts[0],
                src_pts_end_ms=sentence.pts[1],
                detected_language=first.language,
                translation_latency_ms=result.latency_ms,
            )
        )
