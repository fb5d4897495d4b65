"""Anthropic's client, which checks every response against its own types."""

import anthropic
from common import (
    ANSWER,
    CALLS,
    CITY,
    CITY_TOKEN,
    FRANCE,
    REMARK,
    RESULT,
    THOUGHT,
    TOO_LONG,
    URL,
    WEATHER,
    Capital,
    refused,
)

client = anthropic.Anthropic(base_url=URL, api_key="unused", max_retries=0, _strict_response_validation=True)
SMOL = {"model": "smol", "max_tokens": 200, "extra_body": {"temperature": 0}}
AGENT = {
    "model": "puppet",
    "tools": [{"name": "weather", "input_schema": CITY}],
    "thinking": {"type": "enabled", "budget_tokens": 1024},
}


def create(streams, **request):
    if not streams:
        return client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


for streams in (False, True):
    plain = create(streams, **SMOL, messages=FRANCE)
    assert "Paris" in plain.content[0].text and plain.stop_reason == "end_turn", plain
    stopped = create(streams, **SMOL, messages=FRANCE, stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris"), stopped
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    cut = create(streams, **SMOL | {"max_tokens": 1}, messages=begun)
    assert (cut.content[0].text, cut.stop_reason, cut.usage.output_tokens) == (CITY_TOKEN, "max_tokens", 1), cut

    first = create(streams, **AGENT, max_tokens=2000, messages=WEATHER)
    thought, remark, *calls = first.content
    assert (thought.thinking, remark.text, first.stop_reason) == (THOUGHT, REMARK, "tool_use"), first
    assert [call.input for call in calls] == CALLS
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    messages = [*WEATHER, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = create(streams, **AGENT, max_tokens=2000, messages=messages)
    assert (second.content[0].text, second.stop_reason) == (ANSWER, "end_turn"), second
    assert second.usage.cache_read_input_tokens > 0.9 * prompt_tokens(first), second.usage
    assert client.messages.count_tokens(**AGENT, messages=messages).input_tokens == prompt_tokens(second)

    with refused(anthropic.NotFoundError, "not_found_error", "absent"):
        create(streams, **SMOL | {"model": "absent"}, messages=FRANCE)
    with refused(anthropic.BadRequestError, "invalid_request_error", "prompt is too long"):
        create(streams, **SMOL, messages=TOO_LONG)

assert client.messages.parse(**SMOL, messages=FRANCE, output_format=Capital).parsed_output
tools = [{"name": "note", "input_schema": Capital.model_json_schema()}]
forced = create(True, **SMOL, messages=FRANCE, tools=tools, tool_choice={"type": "tool", "name": "note"})
assert Capital(**forced.content[0].input) and forced.stop_reason == "tool_use", forced
assert {model.id: model.max_input_tokens for model in client.models.list()}["smol"] == 1024
