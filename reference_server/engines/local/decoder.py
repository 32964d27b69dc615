"""Decodes a few seconds of audio to timed words with one Whisper model. All calls block."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
from faster_whisper.feature_extractor import FeatureExtractor
from numpy.typing import NDArray
from tokenizers import Tokenizer

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.engines.local.window import DecodedWord, Decoding
from reference_server.languages import UNSPACED
from reference_server.recogniser import AUTO, Audio

_FFT, _HOP = 400, 160
_HANN = np.hanning(_FFT + 1)[:-1].astype(np.float32)
_FULL_WINDOW = 3000  # feature frames in the 30 s that Whisper was trained on
_SILENCE_FRAMES = 200  # padding encoded after the audio
_SILENT_FEATURE = -0.6  # the minimum feature value of speech at a typical level
_STEP = 2 * _HOP  # samples per encoder state
_LEAD_PADDING = SAMPLE_RATE // 5  # Whisper misrecognises a word at offset 0
_UNSPACED_WORD_LENGTH = 2
_MIN_LANGUAGE_PROBABILITY = 0.7
# Filters noise that passed the VAD. A single word can score as low as Whisper's default of -1.
_NO_SPEECH_LIMIT, _MIN_SCORE = 0.6, -1.5
_BEAM_SIZE = 2  # barely slower than 1, which drops a quiet first word


class WhisperDecoder:
    def __init__(self, directory: Path, device: str, workers: int, threads_per_worker: int) -> None:
        self._model = ctranslate2.models.Whisper(
            str(directory),
            device,
            compute_type="int8" if device == "cpu" else "auto",
            inter_threads=workers,
            intra_threads=threads_per_worker,
        )
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._mel_filters = FeatureExtractor(feature_size=self._model.n_mels).mel_filters
        self._end_of_text = self._get_token_id("endoftext")
        self._no_timestamps = self._get_token_id("notimestamps")
        # These calls also warm up the model and detect a faulty device at start-up.
        silence = np.full((1, self._model.n_mels, _FULL_WINDOW), _SILENT_FEATURE, np.float32)
        encoded = self._model.encode(ctranslate2.StorageView.from_array(silence))
        self._silence = np.array(encoded) if device == "cpu" else None
        self.languages = (
            frozenset([AUTO, *(code for code, _ in self._detect_languages(encoded))])
            if self._model.is_multilingual
            else frozenset(["en"])
        )

    def decode(self, audio: Audio, language: str, prefix: Sequence[int], fallback: str) -> Decoding:
        """Decode `audio`, forcing the output to begin with the tokens of `prefix`.

        If `language` is AUTO, `fallback` is used below _MIN_LANGUAGE_PROBABILITY.
        """
        audio = np.pad(audio, (_LEAD_PADDING, 0))
        audio_states, encoded = self._encode(audio)
        if language == AUTO:
            language, probability = self._detect_languages(encoded)[0]
            if fallback and probability < _MIN_LANGUAGE_PROBABILITY:
                language = fallback
        task = [self._get_token_id("startoftranscript")]
        if self._model.is_multilingual:
            task += [self._get_token_id(language), self._get_token_id("transcribe")]
        # The limit exceeds the fastest speech; English needs the fewest tokens per second.
        max_tokens = 12 + (8 if language == "en" else 20) * len(audio) // SAMPLE_RATE
        tokens = self._generate(encoded, task, prefix, min(max_tokens + len(prefix), 220))
        if not tokens:
            return Decoding(language, [])
        frames = len(audio) // _HOP
        path = np.array(self._model.align(audio_states, task, [tokens], frames)[0].alignments)
        indices = np.searchsorted(path[:, 0], np.arange(len(tokens) + 1)).clip(max=len(path) - 1)
        times = (path[indices, 1] * _STEP - _LEAD_PADDING).tolist()
        words = [
            DecodedWord(self._decode_text(tokens[a:b]), tuple(tokens[a:b]), times[a], times[b])
            for a, b in self._split_words(tokens, len(prefix), language)
        ]
        return Decoding(language, [word for word in words if word.text])

    def _encode(self, audio: Audio) -> tuple[Any, Any]:
        """Return the encoder states of `audio`, and those states padded to a full window.

        On a CPU, only `audio` and 2 s of silence are encoded. The 30 s window dominates Whisper's
        cost, but the decoder repeats itself on a shorter one, so the remainder is padded with a
        cached encoding of silence.
        """
        if self._silence is None:
            audio_states = self._model.encode(self._compute_features(audio, _FULL_WINDOW))
            return audio_states, audio_states
        frames = len(audio) // _STEP * 2 + _SILENCE_FRAMES
        audio_states = self._model.encode(self._compute_features(audio, frames))
        states = np.array(audio_states)
        window = np.concatenate([states, self._silence[:, states.shape[1] :]], axis=1)
        return audio_states, ctranslate2.StorageView.from_array(window)

    def _compute_features(self, audio: Audio, frames: int) -> Any:
        padded = np.pad(audio, (_FFT // 2, frames * _HOP + _FFT // 2 - len(audio) - 1))
        windows = np.lib.stride_tricks.sliding_window_view(padded, _FFT)[::_HOP]
        power = np.abs(np.fft.rfft(windows * _HANN)) ** 2
        # einsum avoids BLAS, whose threads would busy-wait on every core.
        mel: NDArray[np.float32] = np.einsum("mf,tf->mt", self._mel_filters, power, order="C")
        log_mel = np.log10(np.maximum(mel, 1e-10))
        features = (np.maximum(log_mel, log_mel.max() - 8) + 4) / 4
        return ctranslate2.StorageView.from_array(features[None].astype(np.float32))

    def _generate(
        self, encoded: Any, task: list[int], prefix: Sequence[int], max_tokens: int
    ) -> list[int]:
        # Reaching max_tokens indicates a loop, so the second attempt forbids repeated n-grams.
        for no_repeat_ngram_size in (0, 3):
            (result,) = self._model.generate(
                encoded,
                [[*task, self._no_timestamps, *prefix]],
                beam_size=_BEAM_SIZE,
                max_length=2 * max_tokens,  # CTranslate2 reserves half for the prompt
                no_repeat_ngram_size=no_repeat_ngram_size,
                suppress_blank=not prefix,
                return_scores=True,
                return_no_speech_prob=True,
            )
            tokens = result.sequences_ids[0]
            if (
                not prefix
                and result.no_speech_prob > _NO_SPEECH_LIMIT
                and result.scores[0] < _MIN_SCORE
            ):
                return []
            if len(tokens) < max_tokens - 1:
                break
        return [token for token in tokens if token < self._end_of_text]

    def _split_words(self, tokens: list[int], first: int, language: str) -> list[tuple[int, int]]:
        """Return word token ranges from index `first`, skipping a previous word's suffix."""
        starts: list[int] = []
        for index in range(first, len(tokens)):
            text = self._tokenizer.decode([tokens[index]])
            if language not in UNSPACED:
                is_start = index == 0 or text.startswith(" ")
            elif starts:
                word = self._tokenizer.decode(tokens[starts[-1] : index])
                is_complete = len(word) >= _UNSPACED_WORD_LENGTH and not word.endswith("\ufffd")
                is_start = is_complete and not _is_punctuation(text)
            else:
                is_start = not _is_punctuation(text)
            if is_start and not (starts and _is_punctuation(text) and text.strip() in "?!:;»"):
                starts.append(index)
        return list(zip(starts, [*starts[1:], len(tokens)], strict=False))

    def _decode_text(self, tokens: list[int]) -> str:
        # An incomplete UTF-8 sequence decodes to U+FFFD.
        text = str(self._tokenizer.decode(tokens)).replace("\ufffd", "").strip()
        return "" if _is_punctuation(text) else text

    def _detect_languages(self, encoded: Any) -> list[tuple[str, float]]:
        return [(token.strip("<|>"), p) for token, p in self._model.detect_language(encoded)[0]]

    def _get_token_id(self, name: str) -> int:
        token = self._tokenizer.token_to_id(f"<|{name}|>")
        if token is None:
            raise ValueError(f"the tokenizer has no <|{name}|> token")
        return int(token)


def _is_punctuation(text: str) -> bool:
    return all(unicodedata.category(character)[0] in "PZ" for character in text)
