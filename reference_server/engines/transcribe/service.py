"""The adapter for the Amazon Transcribe SDK."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import partial
from importlib import import_module
from typing import Any

from aws_sdk_transcribe_streaming import models
from aws_sdk_transcribe_streaming.client import AsyncTranscribeStreamingClient
from aws_sdk_transcribe_streaming.config import AsyncTranscribeStreamingConfig
from smithy_aws_core.identity import AWSCredentialsIdentity, StaticCredentialsResolver
from smithy_http.aio.crt import AWSCRTHTTPClient, AWSCRTHTTPClientConfig

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.engines.aws.clients import open_session
from reference_server.engines.transcribe.results import Item, Result
from reference_server.engines.transcribe.session import TranscribeSession
from reference_server.recogniser import Listener, Session, SessionOptions

import_module("awscrt")  # fail at start-up: the SDK imports it lazily

# The SDK lists each language's most common locale first, except for French.
_LOCALES = {code.partition("-")[0]: str(code) for code in reversed(models.LanguageCode)}
_LOCALES["fr"] = "fr-FR"


class TranscribeRecogniser:
    name = "transcribe"
    languages = frozenset(_LOCALES)
    models = ()

    def __init__(self, region: str) -> None:
        self._region = region
        # Use boto3's credential chain, so that the recogniser and the tiers share one identity.
        self._credentials = open_session("Amazon Transcribe", region).get_credentials()
        self._transport = AWSCRTHTTPClient(client_config=AWSCRTHTTPClientConfig(force_http_2=True))

    def open(self, options: SessionOptions, listener: Listener) -> Session:
        connect = partial(self._open_call, _LOCALES[options.language])
        return TranscribeSession(connect, options.language, listener)

    @asynccontextmanager
    async def _open_call(self, locale: str) -> AsyncIterator[_Call]:
        credentials = await asyncio.to_thread(self._credentials.get_frozen_credentials)
        identity = AWSCredentialsIdentity(
            access_key_id=credentials.access_key,
            secret_access_key=credentials.secret_key,
            session_token=credentials.token,
        )
        config = await AsyncTranscribeStreamingConfig.resolve(
            region=self._region,
            aws_credentials_identity_resolver=StaticCredentialsResolver(identity),
            max_attempts=1,  # sent audio cannot be replayed
            transport=None,  # set below, since the client would copy one given here
        )
        # Transcribe requires one connection per stream. A copy of the transport shares its I/O
        # thread, but reloads the certificate store, which is slow.
        async with await asyncio.to_thread(deepcopy, self._transport) as transport:
            responses = _record_responses(transport)
            client = AsyncTranscribeStreamingClient(
                config, plugins=[lambda settings: setattr(settings, "transport", transport)]
            )
            request = models.StartStreamTranscriptionInput(
                language_code=locale,
                media_sample_rate_hertz=SAMPLE_RATE,
                media_encoding="pcm",
                enable_partial_results_stabilization=True,
                partial_results_stability="medium",
            )
            yield _Call(await client.start_stream_transcription(request), responses)


def _record_responses(transport: Any) -> list[Any]:
    responses, send = [], transport.send

    async def send_and_record(*args: Any, **options: Any) -> Any:
        responses.append(await send(*args, **options))
        return responses[-1]

    transport.send = send_and_record
    return responses


class _Call:
    def __init__(self, stream: Any, responses: list[Any]) -> None:
        self._stream = stream
        self._responses = responses

    async def send(self, pcm: bytes) -> None:
        event = models.AudioStreamAudioEvent(models.AudioEvent(audio_chunk=pcm))
        await self._stream.input_stream.send(event)

    async def end_input(self) -> None:
        await self._stream.input_stream.close()

    async def iter_results(self) -> AsyncIterator[Result]:
        _, events = await self._stream.await_output()
        async for event in events:
            if isinstance(event, models.TranscriptResultStreamTranscriptEvent):
                transcript = event.value.transcript
                for result in (transcript.results if transcript else None) or ():
                    items = result.alternatives[0].items if result.alternatives else None
                    yield Result([_convert_item(item) for item in items or ()], result.is_partial)
        # The SDK reports a lost connection as a normal end, which would silently drop speech.
        if not self._responses[-1]._stream._remote_completion_future.done():
            raise ConnectionError("the connection closed before the final results")


def _convert_item(item: Any) -> Item:
    start, end = (round(seconds * SAMPLE_RATE) for seconds in (item.start_time, item.end_time))
    return Item(item.content or "", start, end, item.type == "punctuation", bool(item.stable))
