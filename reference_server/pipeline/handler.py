"""Validates the config of a TranslateStream call, and runs its Stream."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, closing

from grpc import StatusCode

from reference_server.components import ServerComponents
from reference_server.errors import RpcStatusError
from reference_server.messages import ENGINE_HEADER, Context, Message
from reference_server.pipeline.stream import Stream, make_idle_error
from reference_server.recogniser import SessionOptions
from reference_server.telemetry import log, session_id


async def translate_stream(
    components: ServerComponents, requests: AsyncIterator[Message], context: Context
) -> AsyncGenerator[Message]:
    config = await _read_config(requests, components.idle_timeout_s)
    if config is None:
        return
    session_id.set(config.session_id)
    source, target = components.speech_languages.resolve(config.src_lang, config.tgt_lang)
    # Only preloaded models can be selected, so that a client cannot trigger a download.
    model = config.whisper_model if config.whisper_model in components.recogniser.models else ""
    options = SessionOptions(source, config.enable_diarization, model)

    with components.limiter.acquire_slot():
        profile = await components.profiles.get((source, target))
        await context.send_initial_metadata(((ENGINE_HEADER, components.engine),))
        log.info("opened: %s to %s, model %s", source, target, model or "default")
        stream = Stream(
            requests,
            components.recogniser,
            options,
            components.chain,
            target,
            profile,
            components.idle_timeout_s,
        )
        with closing(stream), components.limiter.register_stream(stream):
            async with aclosing(stream.output.iter_responses()) as responses:
                async for response in responses:
                    yield response


async def _read_config(requests: AsyncIterator[Message], timeout_s: float) -> Message | None:
    try:
        async with asyncio.timeout(timeout_s):
            first = await anext(requests, None)
    except TimeoutError:
        raise make_idle_error(timeout_s) from None
    if first is None:
        return None
    if (payload := first.WhichOneof("payload")) != "config":
        raise RpcStatusError(
            StatusCode.FAILED_PRECONDITION,
            f"the first message must be a config, not {payload or 'an empty one'}",
        )
    return first.config
