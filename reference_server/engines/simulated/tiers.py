"""Tiers that look up the bundled clips' reference translations."""

import asyncio
from functools import cache, lru_cache

from hibiki_assets import fixtures
from hibiki_assets.fixtures import Clip
from reference_server.languages import get_word_separator
from reference_server.translator import OnPartial, Request, Translation


class SimulatedTier:
    name = "simulated"
    pairs = None

    def __init__(self, delay_s: float) -> None:
        self._delay_s = delay_s

    async def translate(self, request: Request, on_partial: OnPartial) -> Translation:
        text = lookup_translation(request.text, request.target)
        await asyncio.sleep(self._delay_s / 2)
        on_partial(text[: len(text) // 2])
        await asyncio.sleep(self._delay_s / 2)
        return Translation(text, "Speak in a neutral tone (simulated).")


@lru_cache(maxsize=1024)
def lookup_translation(text: str, target: str) -> str:
    """Map each run of words from a clip to a proportional slice of its translation."""
    words, slices, position = text.split(), [], 0
    while position < len(words):
        locations = _index_words().get(words[position], [])
        runs = [
            (_measure_run(words, position, clip, first), clip, first) for clip, first in locations
        ]
        # In a tie, prefer the shortest clip.
        best = max(runs, key=lambda run: (run[0], -len(run[1].words)), default=None)
        if best is None or target not in best[1].translations:
            return f"[simulated translation to {target}] {text}"
        length, clip, first = best
        slices.append(_slice_translation(clip, first, first + length, target))
        position += length
    return get_word_separator(target).join(slices)


@cache
def _index_words() -> dict[str, list[tuple[Clip, int]]]:
    locations: dict[str, list[tuple[Clip, int]]] = {}
    for clip in fixtures.clips().values():
        for index, word in enumerate(clip.words):
            locations.setdefault(word.text, []).append((clip, index))
    return locations


def _measure_run(words: list[str], position: int, clip: Clip, first: int) -> int:
    length = 0
    for word in clip.words[first : first + len(words) - position]:
        if word.text != words[position + length]:
            break
        length += 1
    return length


def _slice_translation(clip: Clip, first: int, last: int, target: str) -> str:
    translation = clip.translations[target]
    units = translation.split() if get_word_separator(target) else list(translation)
    start, end = (len(units) * index // len(clip.words) for index in (first, last))
    selected = units[start : max(end, start + 1)]
    return get_word_separator(target).join(selected)
