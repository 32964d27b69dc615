"""Recognition of one stream: VAD on the event loop, decoding on a shared thread pool."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.engines.local.transcript import Transcript
from reference_server.engines.local.utterances import Detector, Segmenter
from reference_server.engines.local.voices import SpeakerTracker
from reference_server.engines.local.window import DecodedWord, Decoder, Decoding, UtteranceTail
from reference_server.languages import get_word_separator
from reference_server.recogniser import AUTO, Audio, Listener, SessionOptions, Update, Word

_SLICE_SAMPLES = SAMPLE_RATE // 2  # the VAD blocks the event loop for about 1 ms per slice
MAX_BUFFERED = 30 * SAMPLE_RATE


class DecodeThreadPool:
    """Decoder threads. Only urgent decodes are queued; others require an idle thread."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="whisper")
        self._idle_count = count

    @property
    def has_idle_thread(self) -> bool:
        return self._idle_count > 0

    async def run(self, decode: Callable[[], Decoding]) -> Decoding:
        self._idle_count -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, decode)
        finally:
            self._idle_count += 1


class WhisperSession:
    def __init__(
        self,
        decoder: Decoder,
        detector: Detector,
        workers: DecodeThreadPool,
        options: SessionOptions,
        listener: Listener,
    ) -> None:
        self._decoder = decoder
        self._workers = workers
        self._options = options
        self._listener = listener
        self._segmenter = Segmenter(detector)
        self._utterances = self._segmenter.utterances
        self._transcript: Transcript | None = None  # of _utterances[0]
        self._previous_tail: UtteranceTail | None = None
        self._speakers = SpeakerTracker()
        self._language = ""  # result of the last decode
        self._fallback = ""  # the language of the last confirmed word
        self._sentence_ended = True
        self._audio_added = asyncio.Event()
        self._progressed = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def backlog(self) -> int:
        decoded_to = self._transcript.decoded_to if self._transcript else 0
        return sum(max(u.speech_end - max(u.speech_start, decoded_to), 0) for u in self._utterances)

    @property
    def watermark(self) -> int:
        if self._transcript:
            return self._transcript.confirmed_to
        if self._utterances:
            return self._utterances[0].speech_start
        return self._segmenter.earliest_next_start

    async def feed(self, audio: Audio) -> None:
        for offset in range(0, len(audio), _SLICE_SAMPLES):
            if offset:
                await asyncio.sleep(0)
            await self._wait_until(
                lambda: sum(len(u.audio) for u in self._utterances) < MAX_BUFFERED
            )
            self._segmenter.feed(audio[offset : offset + _SLICE_SAMPLES])
            if self._utterances:
                self._audio_added.set()

    async def drain(self) -> None:
        self._segmenter.close_utterance()
        self._audio_added.set()
        await self._wait_until(lambda: not self._utterances)

    def close(self) -> None:
        self._task.cancel()
        self._utterances.clear()
        self._progressed.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._task.done():
                raise RuntimeError("recognition has stopped")
            self._progressed.clear()
            await self._progressed.wait()

    async def _run(self) -> None:
        try:
            while True:
                self._audio_added.clear()
                if await self._process_next():
                    self._progressed.set()
                else:
                    await self._audio_added.wait()
        except Exception as error:
            self._listener.on_error(error)
        finally:
            self._progressed.set()

    async def _process_next(self) -> bool:
        """Run the next step for the first utterance. Return False if there is none."""
        if not self._utterances:
            return False
        utterance = self._utterances[0]
        transcript = self._transcript = self._transcript or Transcript(
            utterance, self._previous_tail
        )
        if (confirmed := transcript.skip_pause()) is not None:
            self._report_update(transcript, confirmed)
        elif transcript.is_due and (transcript.urgent or self._workers.has_idle_thread):
            await self._decode(transcript)
        elif utterance.closed:
            self._utterances.popleft()
            self._transcript = None
            # A prefix in one language would bias detection for the next utterance.
            self._previous_tail = None if self._options.language == AUTO else transcript.get_tail()
            if utterance.is_speech:
                self._listener.on_update(
                    Update(self._convert_words(transcript.hypothesis), "", utterance.ended_by_pause)
                )
        else:
            return False
        return True

    async def _decode(self, transcript: Transcript) -> None:
        window = transcript.get_window()
        language = transcript.language or self._options.language
        decoding = await self._workers.run(
            partial(window.decode, self._decoder, language, self._fallback, self._options.diarize)
        )
        self._language = decoding.language
        self._report_update(transcript, transcript.advance(window, decoding))

    def _report_update(self, transcript: Transcript, confirmed: list[DecodedWord]) -> None:
        hypothesis = get_word_separator(self._language).join(
            word.text for word in transcript.hypothesis
        )
        self._listener.on_update(Update(self._convert_words(confirmed), hypothesis))

    def _convert_words(self, decoded_words: list[DecodedWord]) -> list[Word]:
        if decoded_words:
            self._fallback = self._language
        language = self._language if self._options.language == AUTO else ""
        words = []
        for decoded in decoded_words:
            label = self._speakers.get_label(decoded.voice) if self._options.diarize else (0, "")
            text = decoded.text
            if self._sentence_ended and text.islower():
                text = text.capitalize()
            self._sentence_ended = decoded.is_sentence_end
            words.append(Word(text, decoded.start, decoded.end, *label, language))
        return words
