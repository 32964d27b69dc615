"""A fault for `explore` to detect. No written scenario may trigger it."""

from reference_server.faults.modifiers import Replacement
from reference_server.faults.registry import fault
from reference_server.faults.translate.interceptors import (
    CallInterceptor,
    is_audio,
    shift_pts,
    with_interceptor,
)
from reference_server.messages import Message


@fault(
    "flush-counts-gap-twice",
    "pts.follows-client-clock",
    command="explore",
    args="--seed 1 --duration 40s",
)
@with_interceptor
class FlushCountsGapTwice(CallInterceptor):
    """A flush after a PTS gap adds the gap again to the PTS of every later sentence."""

    _gaps_ms = _error_ms = 0

    async def on_request(self, request: Message) -> Replacement:
        if is_audio(request) and self.call.gap_ms > 1:
            self._gaps_ms += self.call.gap_ms
        elif request.control.flush:
            self._error_ms = self._gaps_ms
        return None

    async def on_response(self, response: Message) -> Replacement:
        if response.HasField("sentence"):
            shift_pts(response.sentence, self._error_ms)
        return None
