"""Faults in streams that share a connection, or that follow a lost one."""

from reference_server.faults.modifiers import Replacement
from reference_server.faults.registry import fault
from reference_server.faults.translate.interceptors import (
    Call,
    CallInterceptor,
    clear_audio,
    on_sentence,
    shift_pts,
    with_interceptor,
)
from reference_server.messages import Message


@fault(
    "connection-shares-clock",
    "lifecycle.streams-are-isolated",
    "beside-speech",
    defect="shared-state",
)
@on_sentence
def use_pts_origin_of_connection(call: Call, sentence: Message) -> None:
    """A stream's PTS are relative to the first PTS of the oldest stream on its connection."""
    peer = call.context.peer()
    oldest = next(other for other in call.open_calls if other.context.peer() == peer)
    shift_pts(sentence, oldest.origin_ms - call.origin_ms)


@fault(
    "replay-after-drop-ignored",
    "lifecycle.replay-is-translated",
    "burst-replay-after-disconnect",
    defect="sentence-twice",
)
@with_interceptor
class ReplayAfterDropIgnored(CallInterceptor):
    """Audio is ignored if a stream that did not finish had already sent its PTS."""

    async def on_request(self, request: Message) -> Replacement:
        call = self.call
        if request.audio_chunk.pts_end_ms and any(
            start_ms <= request.audio_chunk.pts_start_ms < end_ms
            for start_ms, end_ms in call.shared.get("received", ())
        ):
            clear_audio(request)
        return None

    def on_cancel(self) -> None:
        self.call.shared.setdefault("received", []).append((self.call.origin_ms, self.call.pts_ms))
