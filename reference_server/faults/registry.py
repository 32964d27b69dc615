"""Declares, discovers and lists cases. A case is a fault or a legal variant.

    @fault("pts-swapped", "pts.start-not-after-end", "pts-from-zero")
    @on_sentence
    def swap_pts(call: Call, sentence: Message) -> None:
        '''A sentence's start and end are swapped.'''

The decorated object is an Extension class, or a function converted by a modifier decorator. Its
docstring is the case's summary. Lists of names are separated by spaces.
"""

import inspect
import pkgutil
import shlex
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from textwrap import fill
from typing import Literal

import msgspec

from reference_server import faults
from reference_server.extension import Extension

Modifier = Callable[[Namespace], Extension]
# explore-only: a fault that generated streams detect and no written scenario does.
Kind = Literal["fault", "variant", "explore-only"]

# For faults that hang: shorter timeouts that a conforming server still meets under load.
SHORT_TIMEOUTS = "--timeout-scale 0.3"


class Trigger(msgspec.Struct, frozen=True):
    """hibiki-harness COMMAND bundled --fault NAME [--only SCENARIO]... ARGUMENTS"""

    command: Literal["check", "load", "explore"] = "check"
    scenarios: tuple[str, ...] = ()  # empty selects all scenarios
    arguments: tuple[str, ...] = ()


class CaseInfo(msgspec.Struct, frozen=True, kw_only=True):
    """One entry of `serve --list-faults json`."""

    name: str
    summary: str = msgspec.field(name="about")
    protocol: str
    kind: Kind
    rule_ids: tuple[str, ...] = msgspec.field(
        name="trips", default=()
    )  # "slo" if a load SLO detects it
    # Keys of KNOWN_DEFECTS or LEGAL_BEHAVIOURS.
    categories: tuple[str, ...] = msgspec.field(name="stands_for", default=())
    trigger: Trigger = Trigger()
    group: str = msgspec.field(name="company", default="")  # variants that can share a server


@dataclass(frozen=True)
class Case:
    info: CaseInfo
    modifier: Modifier


def fault(
    name: str,
    rule_ids: str,
    scenarios: str = "",
    *,
    defect: str = "",
    args: str = "",
    command: Literal["check", "load", "explore"] = "check",
    protocol: str = "translate",
) -> Callable[[Modifier], Case]:
    """Declare a fault that all `rule_ids` must detect. `args` are appended to `command`."""

    def create_case(modifier: Modifier) -> Case:
        info = CaseInfo(
            name=name,
            summary=_get_summary(modifier),
            protocol=protocol,
            kind="explore-only" if command == "explore" else "fault",
            rule_ids=tuple(rule_ids.split()),
            categories=tuple(defect.split()),
            trigger=Trigger(command, tuple(scenarios.split()), tuple(shlex.split(args))),
        )
        return Case(info, modifier)

    return create_case


def variant(
    name: str,
    behaviours: str = "",
    *,
    group: str = "",
    scenarios: str = "",
    args: str = "",
    protocol: str = "translate",
) -> Callable[[Modifier], Case]:
    """Declare a variant, which may violate only rules specific to the reference server."""

    def create_case(modifier: Modifier) -> Case:
        info = CaseInfo(
            name=name,
            summary=_get_summary(modifier),
            protocol=protocol,
            kind="variant",
            categories=tuple(behaviours.split()),
            trigger=Trigger("check", tuple(scenarios.split()), tuple(shlex.split(args))),
            group=group,
        )
        return Case(info, modifier)

    return create_case


def _get_summary(modifier: Modifier) -> str:
    return " ".join(inspect.cleandoc(modifier.__doc__ or "").partition("\n\n")[0].split())


# Publicly reported defects of streaming speech servers. A test requires a fault for each.
KNOWN_DEFECTS = {
    "last-words-lost": "The words just before the end never arrive.",
    "hang-at-close": "No status follows end or a half-close.",
    "final-held-back": "A complete sentence is not sent until more speech arrives.",
    "giant-final": "Continuous speech is committed rarely, as one long sentence.",
    "committed-still-pending": "The live view shows committed text as uncommitted.",
    "invented-phrases": "Text is emitted for audio without speech.",
    "repetition": "Text loops, or a word is duplicated at a segment boundary.",
    "sentence-twice": "A sentence is sent twice, or repeated speech is dropped as a duplicate.",
    "deaf-after-pause": "Speech after a pause loses its start, or is not recognised.",
    "broken-text": "Text contains invalid characters or decoder tokens.",
    "chunk-size-matters": "The result depends on the chunk size.",
    "speaker-drift": "One voice gets several labels.",
    "translation-stops": "Transcription continues without translation.",
    "question-answered": "The translator answers what it should translate.",
    "translation-debris": "A translation has markup, a preamble or mojibake, or is truncated.",
    "live-flicker": "Rows or words are removed from the live view.",
    "time-drift": "Timestamps drift, restart or jump.",
    "times-carried-over": "Timestamps continue from an earlier stream.",
    "inverted-times": "Timestamps are negative, or end before they start.",
    "overtaking": "A short sentence arrives before the preceding long one.",
    "shared-state": "Streams share a decoder's state or a language setting.",
    "slots-leak": "Cancelled or rejected streams leak slots.",
    "one-stream-harms-all": "One stream's disconnect or work stops the others.",
    "silent-queue": "A stream over the limit is queued without a response.",
    "lag-or-time-limit": "Delay grows with a stream's age, or output stops at some age.",
    "idle-or-burst": "An idle gap loses state, or a burst loses audio.",
    "memory-grows": "Memory grows within a stream, or from one stream to the next.",
    "mute-or-cold": "A healthy server sends no responses, or is slow on its first stream.",
    "ragged-audio": "A partial sample crashes the server, or an error never becomes a status.",
    "keepalive-drop": "An idle stream is aborted.",
    "size-limit": "A limit on the request size resets every stream at the same byte count.",
}

# Behaviours that the TranslateStream specification permits. A test requires a variant for each.
LEGAL_BEHAVIOURS = {
    "no-previews": "Neither partials nor live updates are sent.",
    "partials-in-source": "Partials are in the source language.",
    "partials-shrink": "A partial is shorter than the one before.",
    "partials-from-loser": "A partial comes from a tier that then loses.",
    "live-on-change": "A live update is sent only when something changed.",
    "silence-rows": "Empty rows mark silence.",
    "no-trailing-row": "The live view has only committed rows.",
    "oldest-rows-dropped": "Old rows are dropped.",
    "stale-live": "The live view briefly lags behind a sentence.",
    "diarization-ignored": "enable_diarization is ignored.",
    "other-cuts": "Sentence boundaries differ from utterance boundaries.",
    "several-for-one": "One utterance gets several sentences.",
    "one-for-several": "One sentence covers several utterances.",
    "stitcher-calls-model": "The post-stitcher calls the model that a tier also uses.",
    "pts-on-chunk-edges": "PTS are those of chunks, not interpolated.",
    "pts-with-silence": "A span includes the silence around its speech.",
    "tail-after-half-close": "Pending speech is delivered after a half-close without end.",
    "error-after-end": "Audio after end gets an error, after the final sentences.",
    "early-next-tier": "A tier starts early because all before it have failed.",
    "slow": "The server is slow, but within the timeouts.",
    "extra-fields": "Messages have fields that the specification does not define.",
    "trailers-only": "An error status is sent with or without preceding headers.",
}


FORMAT = 1  # version of the JSON listing
_HEADINGS = {
    "fault": "faults",
    "explore-only": "faults that only generated streams detect",
    "variant": "legal variants",
}


@cache
def load_cases() -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for module in pkgutil.walk_packages(faults.__path__, f"{faults.__name__}."):
        for case in vars(import_module(module.name)).values():
            if isinstance(case, Case) and cases.setdefault(case.info.name, case) is not case:
                raise ValueError(f"two cases are named {case.info.name}")
    return cases


def as_json() -> str:
    listing = {
        "format": FORMAT,
        "cases": [case.info for case in load_cases().values()],
        "field_faults": KNOWN_DEFECTS,
        "legal_behaviours": LEGAL_BEHAVIOURS,
    }
    return msgspec.json.encode(listing).decode()


def as_text() -> str:
    infos = [case.info for case in load_cases().values()]
    sections = []
    for protocol in sorted({info.protocol for info in infos}, reverse=True):
        for kind, heading in _HEADINGS.items():
            if selected := [d for d in infos if (d.protocol, d.kind) == (protocol, kind)]:
                sections.append(
                    "\n".join([f"{protocol}: {heading}", *map(_format_entry, selected)])
                )
    return "\n\n".join(sections)


def _format_entry(info: CaseInfo) -> str:
    suffix = f" Detected by {', '.join(info.rule_ids)}." if info.rule_ids else ""
    return fill(
        info.summary + suffix,
        width=100,
        initial_indent=f"  {info.name:<35} ",
        subsequent_indent=" " * 38,
        break_on_hyphens=False,
    )
