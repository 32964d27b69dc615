"""The thresholds and settings with which a target is evaluated."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

Seconds = Annotated[float, msgspec.Meta(gt=0, le=3600)]
Milliseconds = Annotated[int, msgspec.Meta(ge=0, le=60_000)]


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Timeouts and tolerances. The specifications define none, so the defaults are generous."""

    connect_s: Seconds = 5.0  # to connect, and to answer reflection
    refusal_s: Seconds = 5.0  # from an invalid request to the error status
    sentence_s: Seconds = 10.0  # from a flush to its sentence
    close_s: Seconds = 15.0  # from end, or a half-close, to the status
    prompt_s: Seconds = 2.0  # from the end of speech to its sentence, with no flush
    commit_s: Seconds = 20.0  # for speech to stay uncommitted while audio flows
    stale_s: Seconds = 2.0  # for the live transcript to include a committed sentence
    edge_ms: Milliseconds = 500  # between a span boundary and the speech boundary, plus one chunk
    rounding_ms: Milliseconds = 20  # for a PTS to lie outside the range that was sent
    hedge_early_ms: Milliseconds = 50  # for a translator tier to be called before its hedge delay
    hedge_late_ms: Milliseconds = 150  # for a translator tier to be called after its hedge delay

    def scale(self, factor: float) -> Thresholds:
        """Multiplies the timeouts by `factor`. Audio positions do not depend on server speed."""
        return self._map_timeouts(lambda seconds: seconds * factor)

    def extend(self, extra_s: float) -> Thresholds:
        return self._map_timeouts(lambda seconds: seconds + math.ceil(extra_s * 10) / 10)

    def _map_timeouts(self, transform: Callable[[float], float]) -> Thresholds:
        names = (name for name in self.__struct_fields__ if name.endswith("_s"))
        return msgspec.structs.replace(self, **{n: transform(getattr(self, n)) for n in names})


class EvaluationSettings(msgspec.Struct, frozen=True):
    thresholds: Thresholds = msgspec.field(default=Thresholds(), name="bounds")
    speech: bool = True  # whether the target transcribes real speech, so that its text is evidence
    options: dict[str, Any] = {}  # protocol-specific settings
