"""OpenAI's client, which checks every response against its own types."""

import json

import openai
from common import (
    ANSWER,
    CALLS,
    FRANCE,
    REMARK,
    RESULT,
    THOUGHT,
    TOO_LONG,
    TOOL,
    UP_TO_SEVEN,
    URL,
    WEATHER,
    Capital,
    refused,
)

client = openai.OpenAI(base_url=f"{URL}/v1", api_key="unused", max_retries=0, _strict_response_validation=True)
SMOL = {"model": "smol", "temperature": 0}


def chat(streams, **request):
    if not streams:
        return client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        return stream.get_final_completion()


def respond(streams, **request):
    if not streams:
        return client.responses.create(**request)
    with client.responses.stream(**request) as stream:
        events = list(stream)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    arguments = "".join(e.delta for e in events if e.type == "response.function_call_arguments.delta")
    assert arguments == "".join(item.arguments for item in response.output if item.type == "function_call")
    return response


def check_chat(streams):
    choice = chat(streams, **SMOL, messages=FRANCE, logprobs=True, top_logprobs=3).choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop", choice
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content

    agent = {"model": "puppet", "tools": [{"type": "function", "function": TOOL}]}
    first = chat(streams, **agent, messages=WEATHER)
    message = first.choices[0].message
    assert (message.reasoning_content, message.content) == (THOUGHT, REMARK), message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CALLS
    assert first.choices[0].finish_reason == "tool_calls" and first.usage.completion_tokens_details.reasoning_tokens
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in message.tool_calls]
    second = chat(streams, **agent, messages=[*WEATHER, message, *results])
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (ANSWER, "stop"), second
    assert second.usage.prompt_tokens_details.cached_tokens > 0.9 * first.usage.prompt_tokens, second.usage

    with refused(openai.NotFoundError, "model_not_found"):
        chat(streams, model="absent", messages=FRANCE)
    with refused(openai.BadRequestError, "context_length_exceeded"):
        chat(streams, **SMOL, messages=TOO_LONG)


def check_responses(streams):
    cut = respond(streams, **SMOL, input=FRANCE, max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens"), cut

    agent = {"model": "puppet", "tools": [{"type": "function", **TOOL}]}
    first = respond(streams, **agent, input=WEATHER)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == (THOUGHT, REMARK), first
    assert [
        json.loads(call.arguments) for call in calls
    ] == CALLS and first.usage.output_tokens_details.reasoning_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
    second = respond(streams, **agent, input=results, previous_response_id=first.id)
    assert (second.output_text, second.status) == (ANSWER, "completed"), second
    assert second.usage.input_tokens_details.cached_tokens > 0.9 * first.usage.input_tokens, second.usage
    whole = client.responses.input_tokens.count(**agent, input=[*WEATHER, *first.output, *results])
    assert whole.input_tokens == second.usage.input_tokens

    assert client.responses.retrieve(second.id).output_text == ANSWER
    client.responses.delete(first.id)
    with refused(openai.NotFoundError, first.id):
        respond(streams, **agent, input=results, previous_response_id=first.id)


for streams in (False, True):
    check_chat(streams)
    check_responses(streams)

assert {"smol", "puppet", "bert"} <= {model.id for model in client.models.list()}
assert client.models.retrieve("smol").context_length == 1024

assert client.chat.completions.parse(**SMOL, messages=FRANCE, response_format=Capital).choices[0].message.parsed
assert client.responses.parse(**SMOL, input=FRANCE, text_format=Capital).output_parsed
tools = [openai.pydantic_function_tool(Capital)]
forced = chat(True, **SMOL, messages=FRANCE, tools=tools, tool_choice="required", parallel_tool_calls=False)
assert [type(call.function.parsed_arguments) for call in forced.choices[0].message.tool_calls] == [Capital], forced

text = {**SMOL, "prompt": "1, 2, 3, 4,", "stop": "7"}
assert client.completions.create(**text).choices[0].text == UP_TO_SEVEN
# The client's type for these chunks has no place for the null finish reason that the specification shows.
lenient = openai.OpenAI(base_url=f"{URL}/v1", api_key="unused", max_retries=0)
assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(**text, stream=True)) == UP_TO_SEVEN

# By default it asks for base64, which only its lenient form takes.
packed = lenient.embeddings.create(model="bert", input=["a", "b"])
for index, text in enumerate("ab"):
    alone = client.embeddings.create(model="bert", input=text, encoding_format="float").data[0].embedding
    assert max(abs(a - b) for a, b in zip(packed.data[index].embedding, alone, strict=True)) < 1e-3
assert packed.data[0].embedding != packed.data[1].embedding and packed.usage.prompt_tokens == 6
