"""Third-party servers, on a schema other than the bundled one. They run in a thread."""

import asyncio
import contextlib
import threading
from pathlib import Path

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha import reflection, reflection_pb2

from hibiki_assets import protos

PROTO = Path(__file__).with_name("vendor.proto")
SERVICE = "acme.speech.v2.TranslationService"
STATUS_BY_TIER = {
    "primary": "SONNET",
    "secondary": "NOVA",
    "tertiary": "AWS_TRANSLATE",
    "failed": "NOBODY",
}


@contextlib.contextmanager
def run_vendor_server(
    handler,
    *,
    proto=PROTO,
    reflect="v1",
    credentials=None,
    limit=None,
    extra_methods=None,
    socket_address=None,
):
    """Yields the address. `handler(requests, context)` yields responses as dicts, or as bytes.

    `extra_methods` maps (service, method) to a method handler. `socket_address` is a `unix:` URI.
    """
    pool = protos.private_pool(protos.compile_proto(proto))
    method = pool.FindServiceByName(SERVICE).methods[0]
    request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)

    def serialise(value):
        return (
            value if isinstance(value, bytes) else ParseDict(value, response()).SerializeToString()
        )

    methods = {
        (SERVICE, method.name): grpc.stream_stream_rpc_method_handler(
            _limit_streams(handler, limit) if limit else handler, request.FromString, serialise
        )
    }
    if reflect:
        key = (f"grpc.reflection.{reflect}.ServerReflection", "ServerReflectionInfo")
        methods[key] = grpc.stream_stream_rpc_method_handler(
            reflection.aio.ReflectionServicer([SERVICE], pool).ServerReflectionInfo,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
    methods |= extra_methods or {}
    bind_address = socket_address or "127.0.0.1:0"

    async def start():
        server = grpc.aio.server(options=[("grpc.so_reuseport", 0)])
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(service, {name: handle})
                for (service, name), handle in methods.items()
            ]
        )
        if credentials:
            port = server.add_secure_port(bind_address, credentials)
        else:
            port = server.add_insecure_port(bind_address)
        await server.start()
        return server, port

    server, port = _run_on_server_loop(start())
    try:
        yield socket_address or f"127.0.0.1:{port}"
    finally:
        _run_on_server_loop(server.stop(None))


_loop = None


def _run_on_server_loop(coroutine):
    global _loop  # grpc.aio requires one loop for the lifetime of the process
    if _loop is None:
        _loop = asyncio.new_event_loop()
        threading.Thread(target=_loop.run_forever, daemon=True).start()
    return asyncio.run_coroutine_threadsafe(coroutine, _loop).result(30)


def _limit_streams(handler, limit):
    open_calls = set()

    async def handle_with_limit(requests, context):
        if len(open_calls) >= limit:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        open_calls.add(token := object())
        context.add_done_callback(lambda _: open_calls.discard(token))
        async for response in handler(requests, context):
            yield response

    return handle_with_limit


async def respond_with_placeholder(requests, context):
    """Mocked models: finds speech by energy, and answers with the same text every time."""
    configured, span, silence_ms = False, None, 0.0
    async for request in requests:
        kind = request.WhichOneof("payload")
        if kind == "config":
            configured = True
            continue
        if not configured:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "config comes first")
        commit = request.control.flush or request.control.end
        if kind != "control":
            chunk = request.audio_chunk
            pcm = chunk.pcm or request.audio
            samples = np.nan_to_num(np.frombuffer(pcm, "<f4", len(pcm) // 4))
            if len(samples) and np.abs(samples).max() > 0.02:
                span, silence_ms = (span[0] if span else chunk.pts_start_ms, chunk.pts_end_ms), 0
                commit = 15_000 <= span[1] - span[0] < 20_000  # a larger span has a gap
            else:
                silence_ms += len(samples) / 16
                commit = silence_ms >= 500
        if commit and span:
            sentence = {"src_pts_start_ms": span[0], "src_pts_end_ms": span[1]}
            yield {
                "sentence": {**sentence, "translated_text": "text", "translation_status": "NOVA"}
            }
            span = None
        if request.control.end:
            return


def relay_to(address):
    """Relays the vendor's schema to the reference server at `address`, mapping fields by name."""
    reference_pb = protos.messages(protos.bundled("translation.proto"))

    async def relay(requests, context):
        async def forward():
            async for request in requests:
                yield ParseDict(MessageToDict(request), reference_pb.TranslateStreamRequest())

        # The asyncio client can corrupt a status that arrives during a write, so this one blocks.
        loop, upstream = asyncio.get_running_loop(), forward()

        def iter_requests():
            with contextlib.suppress(BaseException):
                while True:
                    yield asyncio.run_coroutine_threadsafe(_get_next(upstream), loop).result()

        channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        call = channel.stream_stream(
            "/hibiki.translate.TranslationService/TranslateStream",
            reference_pb.TranslateStreamRequest.SerializeToString,
            reference_pb.TranslateStreamResponse.FromString,
        )(iter_requests())
        context.add_done_callback(lambda _: channel.close())
        responses = asyncio.Queue()

        def read():
            with contextlib.suppress(grpc.RpcError):
                for response in call:
                    loop.call_soon_threadsafe(responses.put_nowait, response)
            loop.call_soon_threadsafe(responses.put_nowait, None)

        threading.Thread(target=read, daemon=True).start()
        await context.send_initial_metadata(())
        while (response := await responses.get()) is not None:
            yield _to_vendor_schema(MessageToDict(response, preserving_proto_field_name=True))
        if call.code() != grpc.StatusCode.OK:
            await context.abort(call.code(), call.details())

    return relay


async def _get_next(generator):
    return await anext(generator)


def _to_vendor_schema(response):
    def select_fields(fields, *names):
        return {name: fields[name] for name in names if name in fields}

    if sentence := response.get("sentence"):
        fields = select_fields(sentence, "src_pts_start_ms", "src_pts_end_ms", "speaker_id")
        fields |= select_fields(sentence, "translated_text", "source_text")
        return {
            "sentence": {
                **fields,
                "translation_status": STATUS_BY_TIER[sentence["translation_status"]],
            }
        }
    if (live := response.get("live")) is not None:
        rows = [select_fields(row, "text", "translation") for row in live.get("lines", ())]
        return {"live": {"lines": rows, **select_fields(live, "buffer_transcription")}}
    return response
