"""Walks the official clients' own types of messages, and puts an example of each into a history."""

import collections.abc
import json
import sys
import types
import typing
import urllib.error
import urllib.request

import anthropic.types.beta
import ollama
import openai.types.chat
import openai.types.responses
import pydantic
import typing_extensions

ADDRESS, FOUND = sys.argv[1:]
# What stands in these fields must reach the model.
PROSE = {"text", "content", "output", "thinking", "refusal", "query", "arguments", "input", "diff", "stdout"}


def examples(kind, key=""):
    """One for each member of each union. A class is varied where it first appears, one field at a time."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return [example for member in arguments for example in examples(member, key)]
    if origin is typing.Literal:
        return list(arguments if key in ("type", "role") else arguments[:1])
    if origin in (typing.Annotated, typing_extensions.Required, typing_extensions.NotRequired):
        return examples(arguments[0], key)
    if origin in (dict, collections.abc.Mapping) or kind in (object, typing.Any):
        return [{"key": "value"}]
    if origin is not None:
        return [[example] for example in examples(arguments[0], key)] + [[]] if arguments else [None]
    if typing_extensions.is_typeddict(kind):
        fields = typing_extensions.get_type_hints(kind, include_extras=True)
        required = [name for name, field in fields.items() if typing.get_origin(field) is typing_extensions.Required]
        return objects(kind, fields, required)
    if kind is str and key == "definition":
        return ['start: "word"']
    if kind is ollama.Image or kind is str:
        return ["needle" if key in PROSE else "word"]
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        kind.model_rebuild()
        fields = {name: field.annotation for name, field in kind.model_fields.items()}
        return objects(kind, fields, [name for name in fields if kind.model_fields[name].is_required()])
    # What is left are files and dates, which the clients send as text.
    return [{bool: True, int: 1, float: 1.5, type(None): None}.get(kind, "word")]


wholes = {}


def objects(kind, fields, required):
    if kind in wholes:
        return [wholes[kind]]
    wholes[kind] = {}
    choices = {name: examples(field, name) for name, field in fields.items()}
    whole = wholes[kind] = {name: values[0] for name, values in choices.items()}
    least = {name: whole[name] for name in required}
    others = [(name, value) for name, values in choices.items() for value in values[1:] if value or name in PROSE]
    return [whole, least] + [least | {name: value} for name, value in others]


def fault(path, item):
    history = [{"role": "user", "content": "Hello."}, item, {"role": "user", "content": "Go on."}]
    body = {"input" if path == "/v1/responses" else "messages": history, "max_tokens": 8, "stream": False}
    try:
        with urllib.request.urlopen(f"http://{ADDRESS}{path}", json.dumps(body).encode(), timeout=120) as response:
            answer = response.read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()
    is_shown = "needle" in json.dumps(item) and item.get("clear_at") != "next_user_message"
    return "its text is lost" if is_shown and FOUND not in answer else None


faults = []
for path, kind, fewest in [
    ("/v1/chat/completions", openai.types.chat.ChatCompletionMessageParam, 30),
    ("/v1/responses", openai.types.responses.ResponseInputItemParam, 300),
    ("/v1/messages", anthropic.types.MessageParam, 100),
    ("/v1/messages", anthropic.types.beta.BetaMessageParam, 200),
    ("/api/chat", ollama.Message, 5),
]:
    items = list({json.dumps(item): item for item in examples(kind)}.values())
    assert len(items) >= fewest, (path, len(items))
    faults += [f"{path} {json.dumps(item):.300}: {found}" for item in items if (found := fault(path, item))]
sys.exit("\n".join([f"{len(faults)} faults", *faults[:40]]) if faults else 0)
