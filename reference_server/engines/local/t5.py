"""English to German, French and Romanian with T5."""

import asyncio
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
from tokenizers import Tokenizer

from reference_server.engines.local import store
from reference_server.translator import OnPartial, Request, Translation

# For any other target language, T5 outputs German.
_TARGETS = {"de": "German", "fr": "French", "ro": "Romanian"}
_THREADS = 2
# T5 often translates only one of several sentences. Requiring [a-z]{2} excludes "Mr."
_SENTENCE_BREAK = re.compile(r"(?<=[a-z]{2}[.?!])(?<!Mrs\.)\s+(?=[A-Z])")
_ENGLISH_WORDS = {"the", "and", "is", "were", "very", "to", "of", "with"}
_MAX_WORDS = 80  # per segment; T5 was trained on single sentences


class T5Translator:
    name = "t5"
    pairs = tuple(("en", target) for target in _TARGETS)

    def __init__(self, model: str, device: str) -> None:
        self._model, self._tokenizer = store.load("t5", model, device, _load)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="t5")

    async def translate(self, request: Request, on_partial: OnPartial) -> Translation:
        loop = asyncio.get_running_loop()
        finished = threading.Event()
        translated: list[str] = []

        def emit_partial(text: str) -> None:
            if not finished.is_set():
                on_partial(" ".join([*translated, text]))

        def on_progress(text: str) -> bool:
            if not finished.is_set():
                loop.call_soon_threadsafe(emit_partial, text)
            return not finished.is_set()

        try:
            for segment in split_segments(request.text):
                job = partial(self._translate, segment, _TARGETS[request.target], on_progress)
                translated.append(await loop.run_in_executor(self._threads, job))
        finally:
            finished.set()
        return Translation(" ".join(translated))

    def _translate(self, segment: str, language: str, on_progress: Callable[[str], bool]) -> str:
        # For input that resembles a hotel review, t5-small generates an English review instead.
        # Removing the final full stop often prevents this.
        for suffix in ("", "."):
            prompt = f"translate English to {language}: {segment.removesuffix(suffix)}"
            text = self._generate(prompt, on_progress)
            if not is_english(text):
                return text.removesuffix(suffix) + suffix
        raise RuntimeError("T5 output is English, not the target language")

    def _generate(self, prompt: str, on_progress: Callable[[str], bool]) -> str:
        source = self._tokenizer.encode(prompt).tokens
        max_tokens = 3 * len(source)
        ids: list[int] = []
        steps = self._model.generate_tokens(
            source, max_decoding_length=max_tokens, disable_unk=True
        )
        with closing(steps):
            for step in steps:
                word_complete = ids and step.token.startswith("▁")
                if word_complete and not on_progress(self._tokenizer.decode(ids)):
                    return ""
                ids.append(step.token_id)
        if len(ids) >= max_tokens:
            raise RuntimeError(f"T5 output exceeds the limit of {max_tokens} tokens")
        return str(self._tokenizer.decode(ids)).strip()


def split_segments(text: str) -> list[str]:
    sentences = [sentence.split() for sentence in _SENTENCE_BREAK.split(text)]
    return [
        " ".join(words[offset : offset + _MAX_WORDS])
        for words in sentences
        for offset in range(0, len(words), _MAX_WORDS)
    ]


def is_english(text: str) -> bool:
    words = re.findall(r"\w+", text.lower())
    return sum(word in _ENGLISH_WORDS for word in words) >= max(2, len(words) / 4)


def _load(directory: Path, device: str) -> tuple[Any, Any]:
    # T5 overflows in float16.
    compute_type = "int8" if device == "cpu" else "float32"
    model = ctranslate2.Translator(
        str(directory), device, compute_type=compute_type, inter_threads=_THREADS, intra_threads=1
    )
    model.translate_batch([["</s>"]], max_decoding_length=1)  # detects a faulty device
    return model, Tokenizer.from_file(str(directory / "tokenizer.json"))
