"""Sonnet and Nova through Bedrock, and Amazon Translate."""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from reference_server.engines.aws.calls import make_cancellable, run_cancellable
from reference_server.engines.aws.clients import Client, open_client
from reference_server.engines.aws.prompt import build_converse_args, parse_model_output
from reference_server.errors import SetupError
from reference_server.translator import OnPartial, Request, Translation, Translator

_READ_TIMEOUT_S = 120  # upper bound; HedgedChain normally cancels a hung tier first


class IncompleteOutputError(Exception):
    """The model's stop reason is not `end_turn`."""


@dataclass(frozen=True)
class AwsTier:
    name: str
    call: Callable[[Request, OnPartial], Translation]  # blocking
    pairs = None

    async def translate(self, request: Request, on_partial: OnPartial) -> Translation:
        loop = asyncio.get_running_loop()
        is_active = True

        def relay_partial(text: str) -> None:
            loop.call_soon_threadsafe(lambda: on_partial(text) if is_active else None)

        try:
            return await run_cancellable(lambda: self.call(request, relay_partial))
        finally:
            is_active = False


def open_tiers(region: str | None, sonnet_model: str, nova_model: str) -> list[Translator]:
    # No retries: HedgedChain falls back to the next tier.
    bedrock, translate = (
        make_cancellable(open_client(service, region, attempts=1, timeout_s=_READ_TIMEOUT_S))
        for service in ("bedrock-runtime", "translate")
    )
    sonnet = AwsTier("sonnet", partial(_converse, bedrock, sonnet_model))
    nova = AwsTier("nova", partial(_converse_stream, bedrock, nova_model))
    amazon = AwsTier("translate", partial(_translate_text, translate))
    for client, tier in ((bedrock, sonnet), (bedrock, nova), (translate, amazon)):
        _warm_up_client(client, tier)
    return [sonnet, nova, amazon]


def _converse(client: Client, model: str, request: Request, on_partial: OnPartial) -> Translation:
    response = client.converse(**build_converse_args(model, request))
    blocks = response["output"]["message"]["content"]
    return _parse_output("".join(block.get("text", "") for block in blocks), response["stopReason"])


def _converse_stream(
    client: Client, model: str, request: Request, on_partial: OnPartial
) -> Translation:
    output, stop_reason = "", "the stream ended early"  # boto3 does not raise for this
    with closing(client.converse_stream(**build_converse_args(model, request))["stream"]) as events:
        for event in events:
            if token := event.get("contentBlockDelta", {}).get("delta", {}).get("text"):
                output += token
                on_partial(parse_model_output(output).text)
            elif "messageStop" in event:
                stop_reason = event["messageStop"]["stopReason"]
    return _parse_output(output, stop_reason)


def _parse_output(output: str, stop_reason: str) -> Translation:
    if stop_reason != "end_turn":
        raise IncompleteOutputError(stop_reason)
    return parse_model_output(output)


def _translate_text(client: Client, request: Request, on_partial: OnPartial) -> Translation:
    response = client.translate_text(
        Text=request.text, SourceLanguageCode=request.source, TargetLanguageCode=request.target
    )
    return Translation(response["TranslatedText"].strip())


class _WarmUpComplete(Exception):
    pass


def _warm_up_client(client: Client, tier: AwsTier) -> None:
    """Abort one call just before it is sent, to trigger boto3's lazy initialisation."""

    def abort_request(**_: object) -> None:
        raise _WarmUpComplete

    client.meta.events.register("before-send", abort_request)
    try:
        with suppress(_WarmUpComplete):
            tier.call(Request("warm-up", "en", "de"), lambda _: None)
    except Exception as error:
        raise SetupError(f"cannot prepare the {tier.name} tier: {error}") from None
    finally:
        client.meta.events.unregister("before-send", abort_request)
