"""Streams per core and word error rate: the reference recogniser against stock faster-whisper.

Usage: python benchmarks/local_streams.py DIRECTORY [--model tiny]

DIRECTORY holds English recordings of up to 30 s and index.tsv, with the columns `file` and
`transcript`. Both use the same model in int8 on one core, and alternate by recording.
Streams per core is audio seconds over CPU seconds.

The reference recogniser receives 100 ms chunks in real time. Stock re-decodes all the audio so far
after each second, at its cheapest settings (greedy, no timestamps, no retries), and is scored on
its last decode.
"""

import argparse
import asyncio
import csv
import math
import os
import re
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # before numpy: idle threads would add to the CPU time

import soundfile
import soxr
from faster_whisper import WhisperModel
from rapidfuzz.distance import Levenshtein

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.engines.local import open_recogniser
from reference_server.engines.local.store import resolve_model_directory
from reference_server.errors import SetupError
from reference_server.recogniser import Audio, Recogniser, SessionOptions, Update

CHUNK_SAMPLES = SAMPLE_RATE // 10
# Spelling variants that count as equal, for both recognisers.
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
NORMALISED_WORDS = {
    "mr": "mister",
    "mrs": "missus",
    **{str(n): word for n, word in enumerate(DIGITS)},
}


@dataclass
class EngineTotals:
    cpu_s: float = 0.0
    errors: int = 0
    live_texts: int = 0


@dataclass
class RecognitionResult:
    words: list[str] = field(default_factory=list)
    live_texts: int = 0
    displayed_text: str = ""
    speech_samples: int = 0

    def on_update(self, update: Update) -> None:
        self.words += [word.text for word in update.words]
        self.speech_samples += sum(word.end - word.start for word in update.words)
        # Moving words from the hypothesis to the confirmed ones shows nothing new.
        displayed_text = " ".join([*self.words, update.hypothesis])
        self.live_texts += bool(update.hypothesis) and displayed_text != self.displayed_text
        self.displayed_text = displayed_text

    def on_error(self, error: Exception) -> None:
        raise error


def normalise_words(text: str) -> list[str]:
    return [NORMALISED_WORDS.get(word, word) for word in re.findall(r"[\w']+", text.lower())]


def load_recordings(directory: Path) -> list[tuple[str, Audio]]:
    recordings = []
    with (directory / "index.tsv").open(encoding="utf-8-sig", newline="") as index:
        for row in csv.DictReader(index, delimiter="\t", quoting=csv.QUOTE_NONE):
            audio, rate = soundfile.read(directory / row["file"], dtype="float32", always_2d=True)
            if len(audio) > 30 * rate:
                raise ValueError(f"{row['file']} is longer than 30 s")
            recordings.append(
                (row["transcript"], soxr.resample(audio.mean(axis=1), rate, SAMPLE_RATE))
            )
    if not recordings:
        raise ValueError("index.tsv lists no recording")
    return recordings


async def run_reference(recogniser: Recogniser, audio: Audio) -> RecognitionResult:
    result, start_time = RecognitionResult(), time.monotonic()
    session = recogniser.open(SessionOptions("en"), result)
    for offset in range(0, len(audio), CHUNK_SAMPLES):
        await asyncio.sleep(start_time + offset / SAMPLE_RATE - time.monotonic())
        await session.feed(audio[offset : offset + CHUNK_SAMPLES])
    await session.drain()
    session.close()
    return result


def run_stock(model: WhisperModel, audio: Audio) -> RecognitionResult:
    result = RecognitionResult()
    for seconds in range(1, math.ceil(len(audio) / SAMPLE_RATE) + 1):
        segments, _ = model.transcribe(
            audio[: seconds * SAMPLE_RATE],
            language="en",
            beam_size=1,
            temperature=0,
            without_timestamps=True,
        )
        result.words = [segment.text for segment in segments]
        result.live_texts += 1
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="tiny")
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    try:
        clips = load_recordings(options.directory)
        recogniser = open_recogniser(options.model, [], "cpu")
    except KeyError as error:
        parser.error(f"index.tsv has no column {error}")
    except (OSError, ValueError, soundfile.SoundFileError, SetupError) as error:
        parser.error(str(error))
    directory = resolve_model_directory("whisper", options.model)
    model = WhisperModel(str(directory), "cpu", compute_type="int8", cpu_threads=1)
    run_stock(model, clips[0][1][:SAMPLE_RATE])  # the reference warms up on load

    reference, stock, speech_s = EngineTotals(), EngineTotals(), 0.0
    for transcript, audio in clips:
        for totals in (reference, stock):
            start_cpu_s = time.process_time()
            if totals is reference:
                result = asyncio.run(run_reference(recogniser, audio))
            else:
                result = run_stock(model, audio)
            totals.cpu_s += time.process_time() - start_cpu_s
            text = " ".join(result.words)
            totals.errors += Levenshtein.distance(
                normalise_words(transcript), normalise_words(text)
            )
            totals.live_texts += result.live_texts
            speech_s += result.speech_samples / SAMPLE_RATE
            print(
                f"{'reference' if totals is reference else 'stock    '} {text.strip()}",
                file=sys.stderr,
            )

    audio_s = sum(len(audio) for _, audio in clips) / SAMPLE_RATE
    words = sum(len(normalise_words(transcript)) for transcript, _ in clips)
    print(f"{options.model}: {audio_s:.1f} s of audio, {speech_s:.1f} s of speech, {words} words")
    for name, totals in (("reference", reference), ("stock", stock)):
        print(
            f"{name:9}  {audio_s / totals.cpu_s:5.2f} streams per core  "
            f"{100 * totals.errors / words:4.1f}% word error  {totals.live_texts} live texts"
        )
    ratio, extra_error = (
        stock.cpu_s / reference.cpu_s,
        100 * (reference.errors - stock.errors) / words,
    )
    live_rate = reference.live_texts / max(speech_s, 1)
    print(
        f"reference against stock: {ratio:.2f} times the streams, "
        f"{extra_error:+.1f} percentage points of word error rate, "
        f"{live_rate:.2f} live texts per second of speech"
    )


if __name__ == "__main__":
    main()
