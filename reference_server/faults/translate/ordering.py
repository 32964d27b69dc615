"""Faults in the order of a call's first messages, and in its config."""

import asyncio

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.faults.modifiers import Replacement
from reference_server.faults.registry import SHORT_TIMEOUTS, fault
from reference_server.faults.translate.interceptors import (
    Call,
    clear_audio,
    is_audio,
    is_silent,
    make_internal_error,
    make_invalid_error,
    on_close,
    on_config,
    on_control,
    on_request,
)
from reference_server.messages import Message, pb


def _is_early_audio(call: Call, request: Message) -> bool:
    return call.config is None and is_audio(request)


@fault(
    "early-audio-ignored",
    "ordering.audio-before-config",
    "audio-chunk-before-config",
    args=SHORT_TIMEOUTS,
)
@on_request
def drop_audio_before_config(call: Call, request: Message) -> Replacement:
    """Audio before config is dropped, and the call continues."""
    return [] if _is_early_audio(call, request) else None


@fault(
    "early-legacy-audio-ignored",
    "ordering.audio-before-config",
    "legacy-audio-before-config",
    args=SHORT_TIMEOUTS,
)
@on_request
def drop_legacy_audio_before_config(call: Call, request: Message) -> Replacement:
    """Audio before config is rejected in audio_chunk, but dropped in the deprecated field."""
    return [] if _is_early_audio(call, request) and request.HasField("audio") else None


@fault(
    "early-silence-ignored",
    "ordering.audio-before-config",
    "config-comes-second",
    args=SHORT_TIMEOUTS,
)
@on_request
def drop_silence_before_config(call: Call, request: Message) -> Replacement:
    """Audio before config is rejected only if it is not silent."""
    return [] if _is_early_audio(call, request) and is_silent(request) else None


@fault("early-audio-wrong-status", "ordering.audio-before-config", "audio-chunk-before-config")
@on_request
def reject_early_audio_as_invalid(call: Call, request: Message) -> None:
    """Audio before config gets INVALID_ARGUMENT."""
    if _is_early_audio(call, request):
        raise make_invalid_error("send a config first")


@fault("empty-session-fails", "ordering.no-audio-closes-ok", "config-then-end")
@on_control
def fail_end_without_audio(call: Call, flags: Message) -> None:
    """End on a stream that has had no audio gets INTERNAL."""
    if flags.end and not call.audio_ms:
        raise make_internal_error()


@fault("refusal-after-reply", "ordering.refusal-is-silent", "audio-chunk-before-config")
@on_request
def send_update_before_rejection(call: Call, request: Message) -> None:
    """A live update is sent before audio without a config is rejected."""
    if _is_early_audio(call, request):
        call.responses_out.put_nowait(
            pb.TranslateStreamResponse(live={"status": "no_audio_detected"})
        )


@fault("refusal-without-message", "ordering.refusal-has-message", "audio-chunk-before-config")
@on_close
def clear_status_message(call: Call, error: RpcStatusError | None) -> None:
    """An error status has a code but no message."""
    if error:
        raise RpcStatusError(error.code, "")


@fault("early-control-wrong-status", "ordering.control-before-config", "control-before-config")
@on_control
def reject_early_control_as_invalid(call: Call, flags: Message) -> None:
    """A control before config gets INVALID_ARGUMENT."""
    if call.config is None:
        raise make_invalid_error("send a config first")


@fault("second-config-ignored", "ordering.second-config", "second-config")
@on_config
def drop_second_config(call: Call, config: Message) -> Replacement:
    """A config that follows audio is dropped."""
    return [] if call.audio_ms else None


@fault("session-id-required", "config.empty-session-id", "empty-session-id")
@on_config
def require_session_id(call: Call, config: Message) -> None:
    """An empty session_id gets INVALID_ARGUMENT."""
    if not config.session_id:
        raise make_invalid_error("session_id is required")


@fault("diarization-refused", "config.diarization", "two-voices")
@on_config
def reject_diarization(call: Call, config: Message) -> None:
    """enable_diarization gets UNIMPLEMENTED."""
    if config.enable_diarization:
        raise RpcStatusError(StatusCode.UNIMPLEMENTED, "no diarization")


@fault("named-model-is-deaf", "config.known-model", "known-model")
@on_request
def ignore_audio_for_named_model(call: Call, request: Message) -> None:
    """A stream that selects an available model is accepted, but its audio is ignored."""
    if call.config and call.config.whisper_model in call.components.recogniser.models:
        clear_audio(request)


@fault("unknown-model-stalls", "config.unknown-model", "unknown-model")
@on_config
async def delay_unknown_model_error(call: Call, config: Message) -> None:
    """An unknown whisper_model is rejected after 7 s, as with a failed download."""
    if config.whisper_model not in ("", *call.components.recogniser.models):
        await asyncio.sleep(7)
        raise RpcStatusError(StatusCode.NOT_FOUND, "no such model")


@fault("unserved-language-unexplained", "config.unserved-language", "unserved-language")
@on_close
def remove_language_list(call: Call, error: RpcStatusError | None) -> None:
    """The error for an unsupported language does not list the supported languages."""
    if error:
        raise make_invalid_error("bad language") if "supported:" in str(error) else error
