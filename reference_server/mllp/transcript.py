"""Converts recognised words and client tokens to responses, without I/O."""

from collections import deque
from collections.abc import Callable

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.languages import is_sentence_end
from reference_server.messages import Message
from reference_server.mllp.messages import make_text_response
from reference_server.recogniser import Update, Word

MAX_PENDING_SAMPLES = 5 * SAMPLE_RATE  # continuous speech is committed at this interval


class Transcript:
    """Words stay in hyp_var until a sentence end, a pause, a token or MAX_PENDING_SAMPLES.

    Positions are in samples. A token precedes every word whose midpoint is after it.
    """

    def __init__(self, separator: str, send: Callable[[Message], None]) -> None:
        self._separator = separator
        self._send = send
        self._words: list[Word] = []
        self._hypothesis = ""
        self._sent_hypothesis = ""  # the latest hyp_var
        self._in_segment = False  # a word has been received since the last eos
        self.tokens: deque[tuple[int, str]] = deque()  # (position, text), not yet emitted

    def apply_update(self, update: Update, watermark: int) -> None:
        self._hypothesis = update.hypothesis
        for word in update.words:
            self._emit_tokens((word.start + word.end) // 2)
            if word.text:
                self._words.append(word)
                self._in_segment = True
                if is_sentence_end(word.text):
                    self._commit(eos=True)
                elif word.end - self._words[0].start >= MAX_PENDING_SAMPLES:
                    self._commit()
        if update.utterance_ended and self._in_segment:
            self._commit(eos=True)
        self.advance_watermark(watermark)

    def advance_watermark(self, position: int) -> None:
        """Emit the tokens up to `position`, before which no later word can start."""
        self._emit_tokens(position)
        hypothesis = self._separator.join(
            (*(word.text for word in self._words), self._hypothesis)
        ).strip()
        if hypothesis != self._sent_hypothesis:
            self._sent_hypothesis = hypothesis
            self._send(make_text_response(hypothesis=hypothesis))

    def end_segment(self, position: int, *, requested: bool) -> None:
        """Call after the recogniser has drained. If `requested`, always send eos."""
        self._hypothesis = ""
        self._emit_tokens(position)
        if self._in_segment or requested:
            self._commit(eos=True)
        self.advance_watermark(position)

    def flush_on_error(self) -> None:
        """Send the words that were confirmed before the recogniser failed."""
        if self._in_segment:
            self._commit(eos=True)

    def _emit_tokens(self, position: int) -> None:
        while self.tokens and self.tokens[0][0] <= position:
            self._commit(self.tokens.popleft()[1])

    def _commit(self, token: str = "", *, eos: bool = False) -> None:
        words = self._separator.join(word.text for word in self._words)
        self._words, self._sent_hypothesis = [], ""
        self._in_segment &= not eos
        self._send(make_text_response(" ".join(filter(None, (words, token))), eos=eos))
