"""The TranslationService gRPC service and its unary RPCs."""

from grpc import StatusCode

from reference_server.components import ServerComponents
from reference_server.errors import RpcStatusError
from reference_server.limits import MAX_TEXT_BYTES
from reference_server.messages import SCHEMA, Context, Handler, Message, pb
from reference_server.server.grpc_server import Service, wrap_stream_handler
from reference_server.translator import Request


def build_translation_service(components: ServerComponents, handler: Handler) -> Service:
    async def check_health(request: Message, context: Context) -> Message:
        return pb.HealthCheckResponse(
            serving=not components.limiter.closed,
            engine=components.engine,
            active_streams=components.limiter.active,
            max_streams=components.limiter.limit,
        )

    async def translate_text(request: Message, context: Context) -> Message:
        try:
            return await _translate_text(components, request)
        except RpcStatusError as error:
            await context.abort(error.code, str(error))

    return Service(
        SCHEMA.services_by_name["TranslationService"],
        {
            "TranslateStream": wrap_stream_handler(handler, components.idle_timeout_s),
            "HealthCheck": check_health,
            "TranslateText": translate_text,
        },
    )


async def _translate_text(components: ServerComponents, request: Message) -> Message:
    pair = components.text_languages.resolve(request.src_lang, request.tgt_lang)
    if (size := len(request.text.encode())) > MAX_TEXT_BYTES or not request.text.strip():
        message = f"text has {size} bytes; send 1 to {MAX_TEXT_BYTES} bytes of non-blank text"
        raise RpcStatusError(StatusCode.INVALID_ARGUMENT, message)
    with components.limiter.acquire_slot():
        profile = await components.profiles.get(pair)
        result = await components.chain.translate(
            Request(request.text, *pair, profile.prompt), profile.hedge_delay_s, lambda _: None
        )
    return pb.TranslateTextResponse(
        translated_text=result.translation.text,
        emotion_instruction=result.translation.emotion_instruction,
        translation_status=result.status,
        translation_latency_ms=result.latency_ms,
    )
