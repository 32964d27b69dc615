"""Real boto3 clients against each API of the translator mock."""

import asyncio
import contextlib
import http.client
import json
import random
import statistics

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import ProtocolError

from harness.translate.translator_mock.control_api import (
    TIER_NAMES,
    ModelMatcher,
    TierMatching,
)
from harness.translate.translator_mock.controller import MockServerClient
from harness.translate.translator_mock.server import LatencyDistribution
from tests.support.cli import run_harness
from tests.support.hedge import run_hedge_test
from tests.support.waiting import wait_until

SONNET, NOVA = "arn:aws:bedrock:us-east-1:1:inference-profile/us.claude-sonnet", "us.nova-lite:0"
SOURCE_TEXT, GERMAN, SYSTEM = "The baby is sleeping.", "Das Baby schläft.", "Translate into German."


class Aws:
    def __init__(self, url):
        self.url = url
        session = boto3.Session("dummy", "dummy", region_name="us-east-1")
        config = Config(retries={"total_max_attempts": 1}, read_timeout=20, proxies={})
        self.bedrock, self.amazon, self.dynamodb = (
            session.client(service, endpoint_url=url, config=config)
            for service in ("bedrock-runtime", "translate", "dynamodb")
        )
        self.chat = {"messages": [{"role": "user", "content": [{"text": SOURCE_TEXT}]}]}
        self.chat["system"] = [{"text": SYSTEM}]
        self.claude = {"anthropic_version": "bedrock-2023-05-31", "system": SYSTEM}
        self.claude["messages"] = [{"role": "user", "content": SOURCE_TEXT}]

    def call_converse(self, **changes):
        response = self.bedrock.converse(**{"modelId": SONNET, **self.chat, **changes})
        assert response["stopReason"] == "end_turn"
        return response["output"]["message"]["content"][0]["text"]

    def call_converse_stream(self):
        return self._join_deltas(self.bedrock.converse_stream(modelId=NOVA, **self.chat)["stream"])

    def call_anthropic(self):
        return self._invoke(SONNET, self.claude)["content"][0]["text"]

    def call_anthropic_stream(self):
        events = self._invoke_stream(SONNET, self.claude)
        assert (events[0]["type"], events[-1]["type"]) == ("message_start", "message_stop")
        return "".join(e["delta"]["text"] for e in events if e["type"] == "content_block_delta")

    def call_nova(self):
        return self._invoke(NOVA, self.chat)["output"]["message"]["content"][0]["text"]

    def call_nova_stream(self):
        return self._join_deltas(self._invoke_stream(NOVA, self.chat))

    def call_translate(self):
        request = {"Text": SOURCE_TEXT, "SourceLanguageCode": "en", "TargetLanguageCode": "de"}
        return self.amazon.translate_text(**request)["TranslatedText"]

    def _invoke(self, model, body):
        return json.load(self.bedrock.invoke_model(modelId=model, body=json.dumps(body))["body"])

    def _invoke_stream(self, model, body):
        response = self.bedrock.invoke_model_with_response_stream(
            modelId=model, body=json.dumps(body)
        )
        return [json.loads(event["chunk"]["bytes"]) for event in response["body"]]

    def _join_deltas(self, events):
        events = list(events)
        assert {"messageStop": {"stopReason": "end_turn"}} in events
        deltas = (event.get("contentBlockDelta") for event in events)
        return "".join(delta["delta"]["text"] for delta in deltas if delta)


APIS = {
    "converse": "primary",
    "converse_stream": "secondary",
    "anthropic": "primary",
    "anthropic_stream": "primary",
    "nova": "secondary",
    "nova_stream": "secondary",
    "translate": "tertiary",
}


@pytest.fixture(scope="module")
def aws(mock_url):
    return Aws(mock_url)


@contextlib.contextmanager
def record_calls(aws, behaviour, clip="race-1"):
    """Yield a list, which on exit receives the tier and end reason of each call."""
    calls = []
    with run_hedge_test(aws.url, behaviour, clip) as get_calls:
        yield calls
        calls += get_calls()


@pytest.mark.parametrize("api", APIS)
def test_each_api_supports_each_behaviour(aws, api):
    call, tier = getattr(aws, f"call_{api}"), APIS[api]
    assert call() == GERMAN
    responses = {"answer": f"T{TIER_NAMES.index(tier) + 1} {GERMAN}", "empty": "", "blank": " \n "}
    for behaviour, text in responses.items():
        with record_calls(aws, behaviour) as calls:
            assert call() == text
        assert calls == [(tier, "answered" if behaviour == "answer" else "empty")]
    for behaviour, code in (("throttle", "Throttling|TooMany"), ("hang", "Timeout|Unavailable")):
        with record_calls(aws, behaviour) as calls, pytest.raises(ClientError, match=code):
            call()
        assert calls == [(tier, "refused")]
    with record_calls(aws, "drop") as calls, pytest.raises((BotoCoreError, ProtocolError)):
        call()
    assert calls == [(tier, "cut")]


def test_closed_connection_is_recorded(aws):
    connection = http.client.HTTPConnection(aws.url.removeprefix("http://"))
    with run_hedge_test(aws.url, "hang", after_s=60) as get_calls:
        with contextlib.closing(connection):
            connection.request("POST", "/model/sonnet/converse", json.dumps(aws.chat))
            assert wait_until(get_calls) == [("primary", "open")]
        wait_until(lambda: get_calls() != [("primary", "open")])
        assert get_calls() == [("primary", "abandoned")]


def test_only_a_tier_call_with_the_clips_words_belongs_to_the_hedge_test(aws):
    with record_calls(aws, "throttle") as calls:
        assert aws.call_converse(system=[{"text": "Join the fragments."}]) == SOURCE_TEXT
        assert aws.call_converse(system=[{"text": "Translate into Japanese."}]).startswith(
            "赤ちゃん"
        )
        assert aws.call_converse(modelId="haiku") == GERMAN
    with record_calls(aws, "throttle", clip="race-2") as others:
        assert aws.call_converse() == GERMAN
    with record_calls(aws, "throttle") as one, record_calls(aws, "throttle", clip=None) as other:
        assert aws.call_converse() == GERMAN
    assert calls == others == one == other == []


def test_tiers_can_be_distinguished_by_their_prompts(aws):
    client = MockServerClient(aws.url)
    matching = TierMatching(
        ModelMatcher("sonnet", "first"), ModelMatcher("sonnet", "second"), ignore="stitch"
    )
    asyncio.run(client.set_matching(matching))
    try:
        with record_calls(aws, "answer") as calls:
            assert aws.call_converse(system=[{"text": "Stitch first, for German."}]) == SOURCE_TEXT
            assert aws.call_converse(system=[{"text": "You are second."}]) == f"T2 {GERMAN}"
    finally:
        asyncio.run(client.set_matching(TierMatching()))
    assert calls == [("secondary", "answered")]


def test_other_services_and_invalid_bodies_are_rejected(aws):
    with pytest.raises(ClientError, match="supports only Bedrock Runtime"):
        aws.dynamodb.list_tables()
    for body in (b"{}", b"\xff", b"[" * 100_000, b" " * (2 << 20)):
        with pytest.raises(ClientError, match="ValidationException"):
            aws.bedrock.invoke_model(modelId=NOVA, body=body)


def test_latencies_have_the_configured_median_and_p95(monkeypatch):
    monkeypatch.setattr(random, "lognormvariate", random.Random(1).lognormvariate)
    cuts = statistics.quantiles((LatencyDistribution(0.8, 2).draw() for _ in range(20_000)), n=20)
    assert (cuts[9], cuts[18]) == pytest.approx((0.8, 2), rel=0.05)


@pytest.mark.parametrize("option", ["--primary=2s,1s", "--secondary=soon", "--bind=8054"])
def test_error_names_the_invalid_option(option):
    run = run_harness("tiers", option)
    assert run.code == 2
    assert option.partition("=")[0] in run.stderr.splitlines()[-1]
