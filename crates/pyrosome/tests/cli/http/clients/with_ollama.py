"""Ollama's client, which reads every response into its own types."""

import ollama
from common import (
    ANSWER,
    CALLS,
    FRANCE,
    REMARK,
    RESULT,
    THOUGHT,
    TOO_LONG,
    TOOL,
    TWO_TOKENS,
    URL,
    WEATHER,
    Capital,
    refused,
)

client = ollama.Client(URL)
SMOL = {"model": "smol:latest", "options": {"temperature": 0}}
AGENT = {"model": "puppet", "tools": [{"type": "function", "function": TOOL}], "think": True}


def chat(streams, **request):
    if not streams:
        return client.chat(**request)
    lines = list(client.chat(**request, stream=True))
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    lines[-1].message = ollama.Message(
        role="assistant",
        content="".join(line.message.content for line in lines),
        thinking="".join(line.message.thinking or "" for line in lines),
        tool_calls=[call for line in lines for call in line.message.tool_calls or []],
    )
    return lines[-1]


for streams in (False, True):
    plain = chat(streams, **SMOL, messages=FRANCE)
    assert "Paris" in plain.message.content and plain.done_reason == "stop" and plain.eval_duration, plain
    assert Capital.model_validate_json(
        chat(streams, **SMOL, messages=FRANCE, format=Capital.model_json_schema()).message.content
    )

    first = chat(streams, **AGENT, messages=WEATHER).message
    assert (first.thinking, first.content) == (THOUGHT, REMARK), first
    assert [call.function.arguments for call in first.tool_calls] == CALLS
    results = [{"role": "tool", "tool_name": call.function.name, "content": RESULT} for call in first.tool_calls]
    assert chat(streams, **AGENT, messages=[*WEATHER, first, *results]).message.content == ANSWER

    with refused(ollama.ResponseError, "absent", "404"):
        chat(streams, model="absent", messages=FRANCE)
    with refused(ollama.ResponseError, "the context holds 1024", "400"):
        chat(streams, **SMOL, messages=TOO_LONG)

pieces = client.generate(**SMOL, prompt=FRANCE[0]["content"], stream=True)
assert "".join(piece.response for piece in pieces) == plain.message.content
raw = client.generate("smol", "1, 2, 3, 4,", raw=True, options={"temperature": 0, "num_predict": 2})
assert (raw.response, raw.done_reason, raw.eval_count) == (TWO_TOKENS, "length", 2), raw

assert {"smol", "puppet", "bert"} <= {model.model for model in client.list().models}
assert client.show("puppet").capabilities == ["completion", "tools", "thinking"]
assert client.show("bert").capabilities == ["embedding"]
vectors = client.embed("bert", ["a", "b " * 2000]).embeddings
assert len(vectors) == 2 and len(client.embeddings("bert", "a").embedding) == len(vectors[0])
with refused(ollama.ResponseError, "the context holds"):
    client.embed("bert", "b " * 2000, truncate=False)

assert "puppet" in [model.model for model in client.ps().models]
assert client.generate("puppet", keep_alive=0).done_reason == "unload"
assert "puppet" not in [model.model for model in client.ps().models]
