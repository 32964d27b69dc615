"""Finds ordered, disjoint speech spans from SRT or WebVTT subtitles, or by energy VAD."""

import bisect
import html
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from harness.audio.manifest import MAX_SPAN_MS, PAUSE_MS, SpeechSpan
from harness.audio.pcm import SAMPLES_PER_MS, Samples
from harness.audio.text_metrics import format_quoted
from harness.support.config_files import read_text
from harness.support.errors import UsageError

SUFFIXES = (".srt", ".vtt")
MAX_BYTES = 32 << 20
MAX_LINE_LENGTH = 2000

_TIME = r"(?:(\d{1,3}):)?(\d{1,2}):(\d{1,2})(?:[.,](\d{1,3})\d*)?"
_TIMING = re.compile(rf"{_TIME}\s*-->\s*{_TIME}(?:\s.*)?")
_MALFORMED_TIMING = re.compile(r"-?\d+:\S+\s*[-–—]+\s*>|\d+:\d\d:\d\d[.,]\d+\W+\d+:\d\d|\d.*-->")
_NOT_A_CUE = re.compile(r"(?:NOTE|STYLE|REGION)(?:\s|$)")
_MARKUP = re.compile(r"<rt>[^<]*|</?[a-zA-Z\d][^<>]*>|\{\\[^{}]*\}")
_SOUND_DESCRIPTION = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|\*[^*]*\*|[♪♫][^♪♫]*[♪♫]?")
# A dash or chevrons for a change of speaker, and a name in capitals.
_SPEAKER = re.compile(r"^\s*(?:[-–—]+|>>+)?\s*(?:(?:[A-Z][A-Z\d .'-]{1,30})?:\s)?", re.MULTILINE)

FRAME_MS = 10
MIN_LEVEL_DB = -70.0  # of full scale
ABOVE_NOISE_DB = 5.0
BELOW_PEAK_DB = 35.0
MIN_VARIATION_DB = 6.0  # the level of syllables varies by more; that of a tone or noise by less
MIN_SPEECH_MS = 200  # a click or a knock is shorter

_FRAME_SAMPLES = FRAME_MS * SAMPLES_PER_MS
_BAND = slice(3, 50)  # 300 to 5,000 Hz, which excludes low-frequency noise
_WINDOW = np.hanning(_FRAME_SAMPLES).astype(np.float32)
_GROUP_FRAMES = 25  # frames that share a threshold
_CONTEXT_GROUPS = 12  # groups on each side that determine a group's threshold


def read_cues(path: Path) -> list[SpeechSpan]:
    """Omits cues that only describe a sound, such as [music]."""
    spans: list[SpeechSpan] = []
    previous_lines: list[str] = []
    for start_ms, end_ms, lines in sorted(_parse_cues(path), key=lambda cue: cue[0]):
        previous = spans[-1] if spans else SpeechSpan(-1000, -1000)
        # Rolling captions show the previous cue's last line again, above the new one.
        is_rolling = len(lines) > 1 or end_ms - start_ms < 100
        is_adjacent = start_ms - previous.end_ms < 100
        has_repeated_line = is_rolling and is_adjacent and lines[:1] == previous_lines[-1:]
        text, previous_lines = " ".join(lines[has_repeated_line:]), lines or previous_lines
        if not text or end_ms <= start_ms or SpeechSpan(start_ms, end_ms, text) == previous:
            continue
        if start_ms == previous.start_ms or end_ms <= previous.end_ms:
            merged_text = f"{previous.text} {text}"[:MAX_LINE_LENGTH]
            spans[-1] = SpeechSpan(previous.start_ms, max(end_ms, previous.end_ms), merged_text)
            continue
        if start_ms < previous.end_ms:
            spans[-1] = SpeechSpan(previous.start_ms, start_ms, previous.text)
        spans.append(SpeechSpan(start_ms, end_ms, text))
    return spans


def trim_cues_to_speech(
    cues: Sequence[SpeechSpan], speech_spans: Sequence[SpeechSpan]
) -> Iterator[SpeechSpan]:
    """A cue stays visible after its last word, which would understate latency, so it is trimmed."""
    for cue in cues:
        start_index = bisect.bisect_right(speech_spans, cue.start_ms, key=lambda span: span.end_ms)
        end_index = bisect.bisect_left(speech_spans, cue.end_ms, key=lambda span: span.start_ms)
        parts = [
            SpeechSpan(max(span.start_ms, cue.start_ms), min(span.end_ms, cue.end_ms))
            for span in speech_spans[start_index:end_index]
        ]
        # A short overlap at the edge is the adjacent cue's speech.
        parts = [part for part in parts if part.end_ms - part.start_ms >= 150] or parts
        if parts and parts[-1].end_ms - parts[0].start_ms <= MAX_SPAN_MS:
            yield SpeechSpan(parts[0].start_ms, parts[-1].end_ms, cue.text)
        else:
            yield from parts  # the text cannot be divided among them


def _parse_cues(path: Path) -> Iterator[tuple[int, int, list[str]]]:
    """A cue's text extends to the next cue, since real files have blank lines anywhere."""
    text = read_text(path, MAX_BYTES).replace("\ufeff", "").replace("\r\r\n", "\n")
    is_vtt = text.lstrip().startswith("WEBVTT")
    times: tuple[int, int] | None = None
    body: list[str] = []
    after_blank = in_comment = is_identifier = False
    for line_number, raw_line in enumerate(text.splitlines(), 1):
        line = raw_line[:MAX_LINE_LENGTH].strip()
        if timing := _TIMING.fullmatch(line):
            if times:
                yield *times, _extract_speech_lines(body[:-1] if is_identifier else body)
            fields, body = timing.groups(), []
            times = _parse_timestamp_ms(*fields[:4]), _parse_timestamp_ms(*fields[4:])
            if times[1] < times[0]:
                raise UsageError(f"{path}:{line_number}: the cue ends before it starts.")
            in_comment = is_identifier = False
        elif not line or in_comment or (is_vtt and after_blank and _NOT_A_CUE.match(line)):
            in_comment, is_identifier = bool(line), False
        elif _MALFORMED_TIMING.match(line):
            raise UsageError(
                f"{path}:{line_number}: invalid cue timing {format_quoted(line)}. "
                "Write it as 00:01:02,500 --> 00:01:04,000."
            )
        else:
            body.append(line)
            is_identifier = line.isdigit() or (is_vtt and after_blank)  # if a timing line follows
        after_blank = not raw_line
    if times is None:
        raise UsageError(f"{path} contains no cues. Remove it to have speech located by VAD.")
    yield *times, _extract_speech_lines(body)


def _parse_timestamp_ms(hours: str | None, minutes: str, seconds: str, fraction: str | None) -> int:
    total_seconds = (int(hours or 0) * 60 + int(minutes)) * 60 + int(seconds)
    return total_seconds * 1000 + int((fraction or "").ljust(3, "0"))


def _extract_speech_lines(body: Sequence[str]) -> list[str]:
    text = html.unescape(_MARKUP.sub("", "\n".join(body))).replace("\\N", "\n")
    lines = _SPEAKER.sub("", _SOUND_DESCRIPTION.sub(" ", text)).splitlines()
    return [" ".join(line.split()) for line in lines if re.search(r"\w", line)]


def find_speech(blocks: Iterable[Samples]) -> list[SpeechSpan]:
    """Every block but the last must contain a multiple of FRAME_MS."""
    levels = np.concatenate([np.empty(0, np.float32), *map(_compute_levels, blocks)])
    if len(levels) * FRAME_MS < MIN_SPEECH_MS:
        return []
    spans = []
    for start, end in _find_loud_runs(levels > _compute_thresholds(levels)):
        if (end - start) * FRAME_MS >= MIN_SPEECH_MS and _has_level_variation(levels[start:end]):
            spans += [
                SpeechSpan(span_start * FRAME_MS, span_end * FRAME_MS)
                for span_start, span_end in _split_long_run(levels, start, end)
            ]
    return spans


def _compute_levels(block: Samples) -> Samples:
    """The level of each frame in dB, averaged with the adjacent frames."""
    frames = block[: len(block) // _FRAME_SAMPLES * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
    if not len(frames):
        return np.empty(0, np.float32)
    spectrum = np.abs(np.fft.rfft(frames * _WINDOW)[:, _BAND])
    power = 2 * np.square(spectrum).sum(axis=1) / (_FRAME_SAMPLES * np.square(_WINDOW).sum())
    smoothed = sliding_window_view(np.pad(power, 1, mode="edge"), 3).mean(axis=1)
    return np.asarray(10 * np.log10(smoothed + 1e-10), np.float32)


def _compute_thresholds(levels: Samples) -> Samples:
    padded = np.pad(levels, (0, -len(levels) % _GROUP_FRAMES), mode="edge")
    groups = padded.reshape(-1, _GROUP_FRAMES)
    minima = np.pad(groups.min(axis=1), _CONTEXT_GROUPS, mode="reflect")
    maxima = np.pad(groups.max(axis=1), _CONTEXT_GROUPS, mode="edge")
    # Uses the higher side's floor, so that background noise next to digital silence is not speech.
    floors = sliding_window_view(minima, _CONTEXT_GROUPS + 1).min(axis=1)
    noise = np.maximum(floors[:-_CONTEXT_GROUPS], floors[_CONTEXT_GROUPS:])
    peak = sliding_window_view(maxima, 2 * _CONTEXT_GROUPS + 1).max(axis=1)
    threshold = np.maximum(noise + ABOVE_NOISE_DB, peak - BELOW_PEAK_DB).clip(min=MIN_LEVEL_DB)
    return np.asarray(np.repeat(threshold, _GROUP_FRAMES)[: len(levels)], np.float32)


def _find_loud_runs(is_loud: np.ndarray) -> Iterator[tuple[int, int]]:
    """Ranges of loud frames with no pause. Omits runs under 5 frames, which would hide pauses."""
    edges = np.flatnonzero(np.diff(is_loud, prepend=False, append=False)).reshape(-1, 2)
    edges = edges[edges[:, 1] - edges[:, 0] >= 5]
    if len(edges):
        pauses = np.flatnonzero((edges[1:, 0] - edges[:-1, 1]) * FRAME_MS >= PAUSE_MS)
        starts, ends = edges[np.r_[0, pauses + 1], 0], edges[np.r_[pauses, -1], 1]
        yield from zip(starts.tolist(), ends.tolist(), strict=True)


def _has_level_variation(levels: Samples) -> bool:
    low, high = np.percentile(levels[2:-2], (5, 95))
    return bool(high - low >= MIN_VARIATION_DB)


def _split_long_run(levels: Samples, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Splits a range over MAX_SPAN_MS at its quietest frame, which is probably between words."""
    max_frames = MAX_SPAN_MS // FRAME_MS
    while end - start > max_frames:
        earliest, latest = start + max_frames // 3, min(start + max_frames, end - max_frames // 3)
        split_index = earliest + int(levels[earliest:latest].argmin())
        yield start, split_index
        start = split_index
    yield start, end
