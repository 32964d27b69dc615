"""Faults that appear only under load."""

import asyncio

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.registry import fault
from reference_server.faults.translate.interceptors import (
    Call,
    get_pcm,
    on_request,
    on_sentence,
    shift_pts,
)
from reference_server.messages import Message

_SHORT_LOAD = "--streams 8 --duration 12s"


@fault("slow-when-busy", "slo", command="load", args=_SHORT_LOAD, defect="lag-or-time-limit")
@on_sentence
async def delay_under_load(call: Call, sentence: Message) -> None:
    """Each sentence is delayed by 1 s for each open stream above four."""
    await asyncio.sleep(min(len(call.open_calls) - 4, 4))


@fault(
    "clock-wrong-when-busy",
    "pts.follows-client-clock",
    command="load",
    args=_SHORT_LOAD,
    defect="shared-state",
)
@on_sentence
def shift_pts_under_load(call: Call, sentence: Message) -> None:
    """With more than six open streams, the PTS of every fifth sentence are 60 s too high."""
    sentences = call.shared["sentences"] = call.shared.get("sentences", 0) + 1
    if len(call.open_calls) > 6 and sentences % 5 == 0:
        shift_pts(sentence, 60_000)


@fault("memory-runs-out", "slo", command="load", args=_SHORT_LOAD, defect="memory-grows")
@on_request
def retain_all_audio(call: Call, request: Message) -> None:
    """Audio is never freed, and after 4 MB every stream gets INTERNAL.

    A client observes only the final failure. The preceding growth is visible only in telemetry.
    """
    retained = call.shared.setdefault("audio", bytearray())
    if len(retained) > 4_000_000:
        raise RpcStatusError(StatusCode.INTERNAL, "out of memory")
    retained += get_pcm(request)
