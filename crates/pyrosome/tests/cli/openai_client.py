"""Drives a node with the official client, which checks every response against its own types."""

import sys

import openai

client = openai.OpenAI(
    base_url=f"http://{sys.argv[1]}/v1", api_key="unused", max_retries=0, _strict_response_validation=True
)
question = {"model": "smol", "messages": [{"role": "user", "content": "What is the capital of France?"}]}

assert "smol" in [model.id for model in client.models.list()]

whole = client.chat.completions.create(**question, temperature=0, logprobs=True, top_logprobs=3)
choice = whole.choices[0]
assert "Paris" in choice.message.content and choice.finish_reason == "stop", choice
assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content

with client.chat.completions.stream(**question, temperature=0, stream_options={"include_usage": True}) as stream:
    streamed = stream.get_final_completion()
assert streamed.choices[0].message.content == choice.message.content, streamed
assert streamed.usage.total_tokens == whole.usage.total_tokens, streamed

for changes, kind, code in [
    ({"model": "absent"}, openai.NotFoundError, "model_not_found"),
    ({"messages": [{"role": "user", "content": "word " * 600}]}, openai.BadRequestError, "context_length_exceeded"),
]:
    try:
        client.chat.completions.create(**question | changes)
    except kind as error:
        assert error.code == code, error
    else:
        sys.exit(f"{code} was not raised")
