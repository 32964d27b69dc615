"""Puts a response's text in the form that its request asks for: text, tags, JSON or a tool call."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from harness.translate.translator_mock.wire_format import Answer, Json, Tool, TranslationRequest

MAX_SCHEMA_NODES = 200  # bounds a recursive schema
MAX_JSON_EXAMPLES = 32
DEFAULT_FIELD = "translation"

# A prompt asks for a form in a sentence about the output, unless a negation precedes the form.
_OUTPUT_VERB = r"respon[ds]|repl[yi]|answer|return|output|give|emit|produce|format|only|valid"
_NEGATED_JSON = re.compile(r"(?:\b(?:no|not|never|without)|n't)\b[^.,;:\n]{0,30}\bjson", re.I)
_JSON_REQUEST = re.compile(
    rf"(?:{_OUTPUT_VERB})[^.\n]{{0,80}}\bjson|\bjson\b[^.\n]{{0,30}}(?:only|keys?|fields?)\b"
    rf"|(?:{_OUTPUT_VERB})[^.\n{{]{{0,40}}\{{\s*\"\w*translat",
    re.I,
)
_EXAMPLE_KEY = re.compile(r"[{,]\s*[\"']?(\w+)[\"']?\s*:")
_QUOTED_WORD = re.compile(r"[\"'`](\w+)[\"'`]")
_LISTED_KEYS = re.compile(r"\b(?:keys?|fields?|propert(?:y|ies))\b[^.]{0,300}", re.I)
_TAG_NAME = r"(translation|translated\w*|answer|output|result)"
_OUTPUT_TAG = re.compile(rf"<{_TAG_NAME}>(?:[ .…]*</\1>| tags?\b|[^<>]{{0,30}}</\1> tags?\b)")
_NEGATED_TAG = re.compile(r"(?:\b(?:no|not|never|without)|n't)\b[^.,;:\n]{0,30}$", re.I)

# Field names, by what the field holds. The first pattern that matches a name decides.
_LANGUAGE_FIELD = re.compile(r"lang|locale", re.I)
_SOURCE_FIELD = re.compile(r"source|src|original|english|input", re.I)
_METADATA_FIELD = re.compile(
    r"emotion|tone|style|note|reason|think|comment|status|error|speaker|gender|confiden", re.I
)
_TEXT_FIELDS = [
    re.compile(pattern, re.I) for pattern in ("translat", "target|text|output|result|sentence", "")
]


@dataclass(frozen=True)
class AnswerValues:
    text: str
    source_text: str
    language: str


def format_answer(
    request: TranslationRequest, values: AnswerValues, template: str | None
) -> Answer:
    """`template` replaces the inferred content. If a tool is called, it is its input."""
    if request.api == "translate":
        return Answer(values.text)
    content = template and _fill_template(template, values.text, values.language)
    if tool := _select_tool(request):
        if not (content and isinstance(_decode_json(content), dict)):
            content = _encode_instance(tool.input_schema, values)
        return Answer(content, tool.name)
    content = _remove_prefill(content or _infer_content(request, values), request.prefill)
    stops = [stop for stop in request.stop_sequences if stop and stop in content]
    stop = min(stops, key=content.index, default=None)
    return Answer(content.partition(stop)[0] if stop else content, stop_sequence=stop)


def _fill_template(template: str, text: str, language: str) -> str:
    """Replace $text and $language. After a double quote, a value is escaped as in a JSON string."""

    def get_value(match: re.Match[str]) -> str:
        value = text if match[2] == "text" else language
        return json.dumps(value, ensure_ascii=False)[:-1] if match[1] else value

    return re.sub(r'("?)\$(text|language)', get_value, template)


def _select_tool(request: TranslationRequest) -> Tool | None:
    """A model calls an optional tool if it submits the translation, unlike a glossary lookup."""
    for tool in request.tools:
        if "translat" in " ".join((tool.name, *_iter_field_names(tool.input_schema))).lower():
            return tool
    return next((tool for tool in request.tools if tool.is_forced), None)


def _iter_field_names(schema: Json) -> Iterator[str]:
    if isinstance(properties := schema.get("properties"), dict):
        yield from properties


def _infer_content(request: TranslationRequest, values: AnswerValues) -> str:
    if (schema := request.output_schema) is not None or (schema := _infer_schema(request)):
        return _encode_instance(schema, values)
    if tag := _find_output_tag(request):
        return f"<{tag}>{values.text}</{tag}>"
    return values.text


def _find_output_tag(request: TranslationRequest) -> str | None:
    if match := re.fullmatch(r"\s*<(\w+)>\s*", request.prefill):
        return match[1]
    if match := re.fullmatch(r"\s*<(\w+)>.*</\1>\s*", request.earlier_answer, re.DOTALL):
        return match[1]
    for match in _OUTPUT_TAG.finditer(prompt := request.prompt):
        if not _NEGATED_TAG.search(prompt[max(0, match.start() - 40) : match.start()]):
            return match[1]
    return None


def _infer_schema(request: TranslationRequest) -> Json | None:
    """Return the schema of the JSON that the prompt describes, or None if it asks for no JSON."""
    if isinstance(example := _decode_json(request.earlier_answer), dict):
        return _convert_example(example)
    if not ("{" in request.prefill or _is_json_requested(request.prompt)):
        return None
    if not (schemas := list(_iter_prompt_schemas(request))):
        return _build_object_schema(_EXAMPLE_KEY.findall(request.prefill) or [DEFAULT_FIELD])
    # The prompt may show the input as JSON too.
    return next((schema for schema in schemas if "translat" in str(schema).lower()), schemas[0])


def _is_json_requested(prompt: str) -> bool:
    if "{" not in prompt and "json" not in prompt.lower():  # the patterns are slow on a long prompt
        return False
    return bool(_JSON_REQUEST.search(_NEGATED_JSON.sub("", prompt)))


def _iter_prompt_schemas(request: TranslationRequest) -> Iterator[Json]:
    """Yield a schema for each JSON object and each list of keys in the prompt."""
    is_input_json = _decode_json(request.text) is not None
    prompt, end = request.instructions if is_input_json else request.prompt, 0
    for brace in islice(re.finditer(r"\{", prompt), MAX_JSON_EXAMPLES):
        if brace.start() < end:
            continue
        try:
            example, end = json.JSONDecoder().raw_decode(prompt, brace.start())
        except json.JSONDecodeError:  # such as {"translation": string}
            if keys := _EXAMPLE_KEY.findall(prompt[brace.start() :].partition("}")[0]):
                yield _build_object_schema(keys)
        else:
            if example:
                yield example if "properties" in example else _convert_example(example)
    for sentence in _LISTED_KEYS.findall(prompt):
        if keys := _QUOTED_WORD.findall(sentence):
            yield _build_object_schema(keys)


def _decode_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return None


def _build_object_schema(keys: list[str]) -> Json:
    return {"properties": {key: {"type": "string"} for key in keys}}


def _convert_example(example: Any) -> Json:
    match example:
        case dict():
            return {"properties": {key: _convert_example(item) for key, item in example.items()}}
        case [first, *_]:
            return {"type": "array", "items": _convert_example(first)}
        case str() if re.fullmatch(r"\w+(?: ?\| ?\w+)+", example):
            return {"enum": re.findall(r"\w+", example)}
        case str():
            return {"type": "string"}
    return {"const": example}


@dataclass
class _StringField:
    """A free string of an instance. Its value depends on the names of all the others."""

    name: str
    path: str
    value: str = ""


def _encode_instance(schema: Json, values: AnswerValues) -> str:
    """Return an instance of `schema`, with the text in the field that is most likely for it."""
    builder = _InstanceBuilder(schema)
    instance = builder.build_value(schema, "", "")
    candidates = []
    for field in builder.string_fields:
        if _LANGUAGE_FIELD.search(field.name):
            is_source = _SOURCE_FIELD.search(field.name) or "detect" in field.name.lower()
            field.value = "en" if is_source else values.language
        elif _SOURCE_FIELD.search(field.name):
            field.value = values.source_text
        elif _METADATA_FIELD.search(field.name):
            field.value = "" if "error" in field.name.lower() else "neutral"
        else:
            candidates.append(field)
    ranked = [
        field for pattern in _TEXT_FIELDS for field in candidates if pattern.search(field.path)
    ]
    for field in (ranked or builder.string_fields)[:1]:
        field.value = values.text
    if not builder.string_fields and not schema.get("properties"):
        instance = {DEFAULT_FIELD: values.text}
    return json.dumps(instance, ensure_ascii=False, default=lambda field: field.value)


class _InstanceBuilder:
    def __init__(self, root_schema: Json) -> None:
        self.string_fields: list[_StringField] = []
        self._root_schema = root_schema
        self._node_count = 0

    def build_value(self, schema: Any, name: str, path: str) -> Any:
        self._node_count += 1
        if self._node_count > MAX_SCHEMA_NODES:
            return None
        match schema:
            case {"const": value} | {"enum": [value, *_]}:
                return value
            case {"$ref": str(reference)}:
                return self.build_value(self._resolve_reference(reference), name, path)
            case {"properties": dict(properties)}:
                return {
                    key: self.build_value(property_schema, key, f"{path}/{key}")
                    for key, property_schema in properties.items()
                }
            case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [*options]}:
                non_null = (option for option in options if option != {"type": "null"})
                return self.build_value(next(non_null, {"type": "null"}), name, path)
            case {"type": [*types]}:
                options = [{**schema, "type": kind} for kind in types if kind != "null"]
                return self.build_value({"anyOf": options}, name, path)
            case {"type": "array"}:
                return [self.build_value(schema.get("items"), name, path)]
            case {"type": "integer" | "number"}:
                return schema.get("maximum", schema.get("minimum", 1))
            case {"type": "boolean"}:
                return schema.get("default", not re.search("error|fail|refus", name, re.I))
            case {"type": "object"}:
                return {}
            case {"type": "null"}:
                return None
        self.string_fields.append(field := _StringField(name, path))
        return field

    def _resolve_reference(self, reference: str) -> Any:
        schema: Any = self._root_schema
        for key in reference.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, dict) else None
        return schema


def _remove_prefill(content: str, prefill: str) -> str:
    """Return the part of `content` that follows `prefill`, ignoring white space."""
    if "```" in prefill:
        prefill, content = re.sub(r"^.*```\w*", "", prefill, flags=re.DOTALL), f"{content}\n```"
    index = 0
    for character in "".join(prefill.split()):
        while content[index : index + 1].isspace():
            index += 1
        if content[index : index + 1] != character:
            return content
        index += 1
    return content[index:]
