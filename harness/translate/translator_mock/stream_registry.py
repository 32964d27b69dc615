"""Finds the stream that made a request, and the current sentence among a prompt's context."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.translate.translator_mock.control_api import StreamReport, TranslatorExchange
from harness.translate.translator_mock.responses import ClipMatch, find_clip_matches
from harness.translate.translator_mock.wire_format import TranslationRequest

MAX_STREAMS = 4096
MAX_SECTIONS = 64  # the last ones of a user turn are searched for clips
# Tags, blank lines, labels and JSON keys separate the sections of a prompt.
_SECTION_BOUNDARY = re.compile(r"(</?\w[^<>]{0,100}>|\n\s*\n|:\s|\":|\n#+ |\n-{3,})")
_CONTEXT_WORD = re.compile(
    r"context|previous|earlier|preceding|prior|history|so far|(?:last|final) (?:sentence|line)",
    re.I,
)
_LABEL_CHARACTERS = 40


@dataclass(frozen=True)
class Section:
    text: str
    matches: Sequence[ClipMatch]
    has_context_label: bool = False


@dataclass(frozen=True)
class OpenStream:
    report: StreamReport
    log_exchange: Callable[[TranslatorExchange], None]


class StreamRegistry:
    """The streams that a harness has open on the target, the most recently reported last."""

    def __init__(self) -> None:
        self._streams: dict[str, OpenStream] = {}
        # The fallback for `load`, which reports only its control stream. "und" is undetermined.
        self.latest_language = "und"

    def update(self, stream: OpenStream) -> None:
        self.remove(stream.report.key)
        self.latest_language = stream.report.language
        if not stream.report.is_closed and len(self._streams) < MAX_STREAMS:
            self._streams[stream.report.key] = stream

    def remove(self, key: str) -> None:
        self._streams.pop(key, None)

    def find_streams(self, sections: Sequence[Section]) -> list[OpenStream]:
        """Return the streams that best explain the request, the most recently reported first."""
        clips = {match.clip.name for section in sections for match in section.matches}

        def get_score(report: StreamReport) -> tuple[bool, int, bool]:
            has_pending_match = not clips.isdisjoint(report.pending_clips)
            sent_count = len(clips & {*report.translated_clips, *report.pending_clips})
            return has_pending_match, sent_count, bool(report.pending_clips)

        scores = {key: get_score(stream.report) for key, stream in self._streams.items()}
        best_score = max(scores.values(), default=None)
        return [self._streams[key] for key in reversed(scores) if scores[key] == best_score]


def split_sections(request: TranslationRequest) -> list[Section]:
    if request.api == "translate":
        return [Section(request.text, find_clip_matches(request.text))]
    parts = _SECTION_BOUNDARY.split(request.text)  # text and boundaries alternate
    sections = []
    for index in range(0, len(parts), 2)[-MAX_SECTIONS:]:
        if (text := parts[index]).strip():
            label = "".join(parts[max(0, index - 2) : index])[-_LABEL_CHARACTERS:]
            is_context = bool(_CONTEXT_WORD.search(label)) and "</" not in label
            sections.append(Section(text, find_clip_matches(text), is_context))
    return sections


def select_current_section(
    request: TranslationRequest, sections: Sequence[Section], report: StreamReport | None
) -> Section:
    """Return the section with the stream's latest speech, without the clips that are context."""
    sent_clips = (*report.translated_clips, *report.pending_clips) if report else ()
    clip_indexes = {clip: index for index, clip in enumerate(sent_clips)}

    def get_rank(section: Section) -> tuple[int, bool, float]:
        index, end = max(
            (clip_indexes.get(match.clip.name, -1), match.end) for match in section.matches
        )
        return index, not section.has_context_label, end if index >= 0 else 0

    speech_sections = [section for section in sections if section.matches]
    if not speech_sections:
        return Section(request.text, ())
    section = max(reversed(speech_sections), key=get_rank)
    # Unless the prompt announces context, a model would translate text that is sent again.
    if report and report.pending_clips and _CONTEXT_WORD.search(request.prompt):
        context_clips = {*report.translated_clips} - {*report.pending_clips}
        matches = [match for match in section.matches if match.clip.name not in context_clips]
        return Section(section.text if matches else sections[-1].text, matches)
    return section
