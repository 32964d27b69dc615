"""The form of the mock's answers: inferred from a request, or given by a template."""

import asyncio
import json

import anthropic
import boto3
import jsonschema
import msgspec
import pytest
from botocore.config import Config

from harness.translate.options import Tiers
from harness.translate.translator_mock.answer_format import AnswerValues, format_answer
from harness.translate.translator_mock.control_api import TierMatching
from harness.translate.translator_mock.controller import MockServerClient
from harness.translate.translator_mock.wire_format import TranslationRequest

SOURCE_TEXT, GERMAN, SYSTEM = "The baby is sleeping.", "Das Baby schläft.", "Translate into German."
STRING = {"type": "string"}
SCHEMA = {"type": "object", "properties": {"source": STRING, "translation": STRING}}
EXPECTED = {"source": SOURCE_TEXT, "translation": GERMAN}
CHAT = {
    "modelId": "sonnet",
    "system": [{"text": SYSTEM}],
    "messages": [{"role": "user", "content": [{"text": SOURCE_TEXT}]}],
}


def format_content(instructions="", template=None, text="Hallo", **fields):
    request = TranslationRequest("converse", "Hello", instructions, **fields)
    return format_answer(request, AnswerValues(text, "Hello", "de"), template).content


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("Reply in JSON.", {"translation": "Hallo"}),
        ('Return {"translated": "..."}', {"translated": "Hallo"}),
        (
            'Answer with JSON: {"emotion": "calm|sad", "confidence": 0.9, "text": "<here>"}',
            {"emotion": "calm", "confidence": 0.9, "text": "Hallo"},
        ),
        ('Output JSON like {"result": {"de": "..."}}', {"result": {"de": "Hallo"}}),
        ("Respond with JSON: {lang: string, out: string}", {"lang": "de", "out": "Hallo"}),
        (
            "Give a JSON object with the keys `original` and `german`.",
            {"original": "Hello", "german": "Hallo"},
        ),
        (
            'You get {"speech": "..."}. Reply with JSON {"translations": ["..."]}',
            {"translations": ["Hallo"]},
        ),
        (
            f"Reply with JSON that matches {json.dumps(SCHEMA)}",
            {"source": "Hello", "translation": "Hallo"},
        ),
    ],
)
def test_json_follows_the_prompts_description(instructions, expected):
    assert json.loads(format_content(instructions)) == expected


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("Reply with plain text, not JSON.", "Hallo"),
        ("Do not return JSON or Markdown.", "Hallo"),
        ("The input is JSON. Reply with the translation.", "Hallo"),
        ("Reply without <translation> tags.", "Hallo"),
        ("Then add a direction inside <emotion></emotion> tags.", "Hallo"),
        ("Put it inside <translation> tags.", "<translation>Hallo</translation>"),
        ("Format: <output>...</output>", "<output>Hallo</output>"),
    ],
)
def test_text_has_tags_only_if_the_prompt_asks_for_them(instructions, expected):
    assert format_content(instructions) == expected


def test_answer_continues_a_prefill_and_imitates_an_earlier_answer():
    for prefill in ("{", '{"translation":"', '{\n  "out": "'):
        assert list(json.loads(prefill + format_content(prefill=prefill)).values()) == ["Hallo"]
    assert format_content(prefill="<de>", stop_sequences=("</de>",)) == "Hallo"
    assert json.loads(format_content(earlier_answer='{"de": "Ja"}')) == {"de": "Hallo"}


def test_answer_is_valid_for_a_nested_schema():
    segment = {
        "type": "object",
        "properties": {
            "reasoning": STRING,
            "speaker": {"type": "integer", "minimum": 2},
            "mood": {"enum": ["calm", "sad"]},
            "text": {"type": ["null", "string"]},
            "is_final": {"type": "boolean"},
        },
        "required": ["reasoning", "speaker", "mood", "text", "is_final"],
    }
    segments = {"type": "array", "items": {"$ref": "#/$defs/Segment"}}
    schema = {
        "$defs": {"Segment": segment},
        "properties": {"segments": {"anyOf": [{"type": "null"}, segments]}},
    }
    instance = json.loads(format_content(output_schema=schema, text='"Hallo"\n'))
    jsonschema.validate(instance, schema)
    assert instance["segments"][0]["text"] == '"Hallo"\n'


def test_recursive_schema_is_bounded():
    schema = {"properties": {"text": STRING, "left": {"$ref": "#"}, "right": {"$ref": "#"}}}
    assert json.loads(format_content(output_schema=schema))["text"] == "Hallo"


def test_template_is_filled_and_must_contain_the_text():
    assert format_content(template="[$language] $text") == "[de] Hallo"
    assert json.loads(format_content(template='{"a": "$text"}', text='"$text"')) == {"a": '"$text"'}
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert({"answer": "{}"}, Tiers)


@pytest.fixture(scope="module")
def bedrock(mock_url):
    session = boto3.Session("dummy", "dummy", region_name="us-east-1")
    return session.client("bedrock-runtime", endpoint_url=mock_url, config=Config(proxies={}))


def test_converse_calls_a_forced_tool(bedrock):
    tools = [
        {"toolSpec": {"name": "look_up", "inputSchema": {"json": {"type": "object"}}}},
        {"toolSpec": {"name": "submit", "inputSchema": {"json": SCHEMA}}},
    ]
    for choice in ({"tool": {"name": "submit"}}, {"any": {}}, {"auto": {}}):
        request = CHAT | {"toolConfig": {"tools": tools, "toolChoice": choice}}
        response = bedrock.converse(**request)
        tool_use = response["output"]["message"]["content"][0]["toolUse"]
        assert (tool_use["name"], tool_use["input"]) == ("submit", EXPECTED)
        assert response["stopReason"] == "tool_use"
    _, start, *deltas, _, stop, _ = bedrock.converse_stream(**request)["stream"]
    assert start["contentBlockStart"]["start"]["toolUse"]["name"] == "submit"
    parts = [delta["contentBlockDelta"]["delta"]["toolUse"]["input"] for delta in deltas]
    assert json.loads("".join(parts)) == EXPECTED
    assert stop == {"messageStop": {"stopReason": "tool_use"}}

    response = bedrock.converse(**CHAT, toolConfig={"tools": tools[:1]})
    assert response["output"]["message"]["content"] == [{"text": GERMAN}]


def test_converse_follows_an_output_schema(bedrock):
    structure = {"jsonSchema": {"schema": json.dumps(SCHEMA)}}
    output_config = {"textFormat": {"type": "json_schema", "structure": structure}}
    response = bedrock.converse(**CHAT, outputConfig=output_config)
    assert json.loads(response["output"]["message"]["content"][0]["text"]) == EXPECTED


def test_anthropic_sdk_gets_tool_calls_and_structured_output(mock_url):
    request = {"model": "sonnet", "max_tokens": 100, "system": SYSTEM}
    request["messages"] = [{"role": "user", "content": SOURCE_TEXT}]
    tool_request = request | {
        "tools": [{"name": "submit", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "submit"},
    }
    with anthropic.AnthropicBedrock(
        aws_access_key="dummy", aws_secret_key="dummy", aws_region="us-east-1", base_url=mock_url
    ) as client:
        with client.messages.stream(**tool_request) as stream:
            streamed = stream.get_final_message()
        for message in (client.messages.create(**tool_request), streamed):
            assert (message.stop_reason, message.content[0].input) == ("tool_use", EXPECTED)
        output_config = {"format": {"type": "json_schema", "schema": SCHEMA}}
        message = client.messages.create(**request, output_config=output_config)
        assert json.loads(message.content[0].text) == EXPECTED


def test_target_files_template_applies_to_each_tier(bedrock, mock_url):
    table = {"answer": "=> $text", "secondary": {"model": "nova", "answer": "$language|$text"}}
    client = MockServerClient(mock_url)
    asyncio.run(client.set_matching(msgspec.convert(table, Tiers).matching))
    try:
        for model, expected in {"sonnet": f"=> {GERMAN}", "nova": f"de|{GERMAN}"}.items():
            response = bedrock.converse(**CHAT | {"modelId": model})
            assert response["output"]["message"]["content"] == [{"text": expected}]
    finally:
        asyncio.run(client.set_matching(TierMatching()))
