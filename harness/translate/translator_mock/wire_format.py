"""Parses Bedrock Runtime and Translate requests, and encodes their responses."""

import base64
import struct
from dataclasses import dataclass
from typing import Any, Literal
from zlib import crc32

import msgspec

Api = Literal["converse", "anthropic", "nova", "translate"]
OPERATIONS = {  # the last segment of a Bedrock path, and whether its response is streamed
    "converse": False,
    "converse-stream": True,
    "invoke": False,
    "invoke-with-response-stream": True,
}
TRANSLATE_TARGET = "AWSShineFrontendService_20170701.TranslateText"
TRANSLATE_TYPE = "application/x-amz-json-1.1"
MAX_PROMPT_CHARACTERS = 32_000
_STRING_HEADER = 7

Json = dict[str, Any]
_encode = msgspec.json.encode


@dataclass(frozen=True)
class Tool:
    name: str
    input_schema: Json
    is_forced: bool


@dataclass(frozen=True)
class TranslationRequest:
    api: Api
    text: str  # the last user turn, or the text to translate
    instructions: str = ""  # the system prompt, the tools' descriptions and earlier user turns
    model: str = ""
    is_streaming: bool = False
    source: str = ""  # `source` and `target` are set only for the Translate API
    target: str = ""
    tools: tuple[Tool, ...] = ()  # that the request allows the model to call
    output_schema: Json | None = None
    earlier_answer: str = ""  # the latest assistant turn before `text`
    prefill: str = ""  # an assistant turn after `text`, which the answer must continue
    stop_sequences: tuple[str, ...] = ()

    @property
    def prompt(self) -> str:
        return f"{self.instructions}\n{self.text}"

    @property
    def content_type(self) -> str:
        if self.is_streaming:
            return "application/vnd.amazon.eventstream"
        return TRANSLATE_TYPE if self.api == "translate" else "application/json"


@dataclass(frozen=True)
class Answer:
    content: str  # text, or the JSON input of the tool `tool_name`
    tool_name: str | None = None
    stop_sequence: str | None = None  # at which `content` was cut

    @property
    def stop_reason(self) -> str:
        if self.tool_name:
            return "tool_use"
        return "stop_sequence" if self.stop_sequence else "end_turn"


class _Block(msgspec.Struct):
    text: str = ""
    guard_content: dict[str, _Block] = msgspec.field(default_factory=dict, name="guardContent")


class _Turn(msgspec.Struct):
    role: str
    content: str | list[_Block]


class _Chat(msgspec.Struct):
    """The fields that Converse and both InvokeModel request bodies share."""

    messages: list[_Turn]
    system: str | list[_Block] = ""
    anthropic_version: str = ""


class _ConverseToolSpec(msgspec.Struct, rename="camel"):
    name: str
    input_schema: dict[Literal["json"], Json | str]
    description: str = ""


class _ConverseTool(msgspec.Struct, rename="camel"):
    tool_spec: _ConverseToolSpec | None = None  # None for a cache point or a system tool


class _ConverseToolConfig(msgspec.Struct, rename="camel"):
    tools: tuple[_ConverseTool, ...] = ()
    tool_choice: dict[str, dict[str, str]] = {}


class _ConverseTextFormat(msgspec.Struct):
    structure: dict[Literal["jsonSchema"], dict[str, str]]


class _ConverseOutputConfig(msgspec.Struct, rename="camel"):
    text_format: _ConverseTextFormat | None = None


class _InferenceConfig(msgspec.Struct, rename="camel"):
    stop_sequences: tuple[str, ...] = ()


class _ConverseOptions(msgspec.Struct, rename="camel"):
    """Nova's InvokeModel body has these fields too."""

    tool_config: _ConverseToolConfig = msgspec.field(default_factory=_ConverseToolConfig)
    output_config: _ConverseOutputConfig = msgspec.field(default_factory=_ConverseOutputConfig)
    inference_config: _InferenceConfig = msgspec.field(default_factory=_InferenceConfig)

    def build_request_fields(self) -> tuple[Json, list[str]]:
        """Return fields of a TranslationRequest, and the descriptions of the tools."""
        choice = self.tool_config.tool_choice
        specs = [tool.tool_spec for tool in self.tool_config.tools if tool.tool_spec]
        is_forced = "tool" in choice or "any" in choice
        tools = tuple(
            Tool(spec.name, _decode_schema(spec.input_schema.get("json", {})), is_forced)
            for spec in specs
            if choice.get("tool", {}).get("name", spec.name) == spec.name
        )
        fields: Json = {"tools": tools, "stop_sequences": self.inference_config.stop_sequences}
        if text_format := self.output_config.text_format:
            schema = text_format.structure.get("jsonSchema", {}).get("schema", "")
            fields["output_schema"] = _decode_schema(schema)
        return fields, [spec.description for spec in specs]


class _AnthropicTool(msgspec.Struct):
    name: str
    input_schema: Json = {}
    description: str = ""


class _AnthropicToolChoice(msgspec.Struct):
    type: str = "auto"
    name: str | None = None


class _AnthropicFormat(msgspec.Struct):
    schema: Json


class _AnthropicOutputConfig(msgspec.Struct):
    format: _AnthropicFormat | None = None


class _AnthropicOptions(msgspec.Struct):
    tools: tuple[_AnthropicTool, ...] = ()
    tool_choice: _AnthropicToolChoice = msgspec.field(default_factory=_AnthropicToolChoice)
    output_config: _AnthropicOutputConfig = msgspec.field(default_factory=_AnthropicOutputConfig)
    output_format: _AnthropicFormat | None = None  # the beta name of output_config.format
    stop_sequences: tuple[str, ...] = ()

    def build_request_fields(self) -> tuple[Json, list[str]]:
        choice = self.tool_choice
        tools = tuple(
            Tool(tool.name, tool.input_schema, choice.type != "auto")
            for tool in self.tools
            if choice.type != "none" and choice.name in (None, tool.name)
        )
        fields: Json = {"tools": tools, "stop_sequences": self.stop_sequences}
        if output_format := self.output_config.format or self.output_format:
            fields["output_schema"] = output_format.schema
        return fields, [tool.description for tool in self.tools]


class _Translate(msgspec.Struct, rename="pascal"):
    text: str
    source_language_code: str
    target_language_code: str


def parse_bedrock_request(model: str, operation: str, body: bytes) -> TranslationRequest:
    """Raises msgspec.DecodeError."""
    chat = msgspec.json.decode(body, type=_Chat)
    api: Api = "anthropic" if chat.anthropic_version else "nova"
    options: _AnthropicOptions | _ConverseOptions
    if api == "anthropic":
        options = msgspec.json.decode(body, type=_AnthropicOptions)
    else:
        options = msgspec.json.decode(body, type=_ConverseOptions)
    fields, descriptions = options.build_request_fields()
    user_turns, answers = (
        [_join_text(turn.content) for turn in chat.messages if turn.role == role]
        for role in ("user", "assistant")
    )
    prefill = answers.pop() if answers and chat.messages[-1].role == "assistant" else ""
    text = user_turns.pop() if user_turns else ""
    instructions = "\n".join(filter(None, (_join_text(chat.system), *descriptions, *user_turns)))
    return TranslationRequest(
        api="converse" if operation.startswith("converse") else api,
        text=_truncate_prompt(text),
        instructions=_truncate_prompt(instructions),
        model=model,
        is_streaming=OPERATIONS[operation],
        earlier_answer=_truncate_prompt(answers[-1]) if answers else "",
        prefill=prefill,
        **fields,
    )


def parse_translate_request(body: bytes) -> TranslationRequest:
    """Raises msgspec.DecodeError."""
    request = msgspec.json.decode(body, type=_Translate)
    source, target = request.source_language_code, request.target_language_code
    text = _truncate_prompt(request.text)
    return TranslationRequest("translate", text, source=source, target=target)


def encode_response(request: TranslationRequest, answer: Answer) -> bytes:
    if request.api == "translate":
        languages = {"SourceLanguageCode": request.source, "TargetLanguageCode": request.target}
        return _encode({"TranslatedText": answer.content, **languages})
    if request.api == "anthropic":
        block = _build_anthropic_block(answer, is_complete=True)
        return _encode(_build_anthropic_message(request, [block]) | _build_anthropic_stop(answer))
    block = {"text": answer.content}
    if answer.tool_name:
        block = {"toolUse": {**_build_tool_use(answer), "input": msgspec.Raw(answer.content)}}
    output = {"message": {"role": "assistant", "content": [block]}}
    return _encode({"output": output, "stopReason": answer.stop_reason, **_build_metadata()})


def encode_stream(request: TranslationRequest, answer: Answer) -> tuple[bytes, bytes]:
    """Return the event stream in two parts, each with half of the answer's content."""
    content, half = answer.content, len(answer.content) // 2
    first, second = (
        _build_delta(request, answer, text) for text in (content[:half], content[half:])
    )
    start: dict[str, Json]
    end: dict[str, Json]
    if request.api == "anthropic":
        block = _build_anthropic_block(answer, is_complete=False)
        start = {
            "message_start": {"message": _build_anthropic_message(request, [])},
            "content_block_start": {"index": 0, "content_block": block},
        }
        end = {
            "content_block_stop": {"index": 0},
            "message_delta": {
                "delta": _build_anthropic_stop(answer),
                "usage": {"output_tokens": 0},
            },
            "message_stop": {},
        }
    else:
        start = {"messageStart": {"role": "assistant"}}
        if answer.tool_name:
            tool_start = {"toolUse": _build_tool_use(answer)}
            start["contentBlockStart"] = {"contentBlockIndex": 0, "start": tool_start}
        end = {
            "contentBlockStop": {"contentBlockIndex": 0},
            "messageStop": {"stopReason": answer.stop_reason},
            "metadata": _build_metadata(),
        }
    return _encode_events(request, start | first), _encode_events(request, second | end)


def _decode_schema(schema: Json | str) -> Json:
    return msgspec.json.decode(schema, type=Json) if isinstance(schema, str) else schema


def _join_text(content: str | list[_Block]) -> str:
    if isinstance(content, str):
        return content
    texts = (block.guard_content.get("text", block).text for block in content)
    return "\n\n".join(filter(None, texts))


def _truncate_prompt(text: str) -> str:
    """Keep both ends. Scanning a longer prompt would delay the timestamps of other calls."""
    half = MAX_PROMPT_CHARACTERS // 2
    return text if len(text) <= MAX_PROMPT_CHARACTERS else f"{text[:half]}\n{text[-half:]}"


def _build_metadata() -> Json:
    """Token counts are 0, because no model runs."""
    usage = {"inputTokens": 0, "outputTokens": 0, "totalTokens": 0}
    return {"usage": usage, "metrics": {"latencyMs": 0}}


def _build_tool_use(answer: Answer) -> Json:
    return {"toolUseId": "tooluse_mock", "name": answer.tool_name}


def _build_delta(request: TranslationRequest, answer: Answer, text: str) -> dict[str, Json]:
    delta: Json
    if request.api != "anthropic":
        delta = {"toolUse": {"input": text}} if answer.tool_name else {"text": text}
        return {"contentBlockDelta": {"contentBlockIndex": 0, "delta": delta}}
    delta = {"type": "text_delta", "text": text}
    if answer.tool_name:
        delta = {"type": "input_json_delta", "partial_json": text}
    return {"content_block_delta": {"index": 0, "delta": delta}}


def _build_anthropic_block(answer: Answer, *, is_complete: bool) -> Json:
    if answer.tool_name:
        tool_input = msgspec.Raw(answer.content if is_complete else "{}")
        return {
            "type": "tool_use",
            "id": "toolu_mock",
            "name": answer.tool_name,
            "input": tool_input,
        }
    return {"type": "text", "text": answer.content if is_complete else ""}


def _build_anthropic_stop(answer: Answer) -> Json:
    return {"stop_reason": answer.stop_reason, "stop_sequence": answer.stop_sequence}


def _build_anthropic_message(request: TranslationRequest, content: list[Json]) -> Json:
    return {
        "id": "msg_mock",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": content,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    }


def _encode_events(request: TranslationRequest, events: dict[str, Json]) -> bytes:
    return b"".join(_encode_event(request, kind, fields) for kind, fields in events.items())


def _encode_event(request: TranslationRequest, kind: str, fields: Json) -> bytes:
    if request.api == "converse":
        return _encode_frame(kind, fields)
    native = {"type": kind, **fields} if request.api == "anthropic" else {kind: fields}
    return _encode_frame("chunk", {"bytes": base64.b64encode(_encode(native)).decode()})


def _encode_frame(kind: str, fields: Json) -> bytes:
    """Encode one message in AWS's event stream format."""
    header_values = {
        ":event-type": kind,
        ":content-type": "application/json",
        ":message-type": "event",
    }
    headers = b"".join(
        bytes([len(name)])
        + name.encode()
        + struct.pack(">BH", _STRING_HEADER, len(value))
        + value.encode()
        for name, value in header_values.items()
    )
    payload = _encode(fields)
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", crc32(prelude)) + headers + payload
    return message + struct.pack(">I", crc32(message))
