"""Prints transformers' prompt and tokens for each conversation on standard input."""

import copy
import json
import sys
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedEnvironment
from transformers import AutoTokenizer


def render(tokenizer: Any, template: str, case: dict[str, Any]) -> str | None:
    messages = copy.deepcopy(case["messages"])
    if case.get("string_arguments"):
        for message in messages:
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    try:
        prompt: str = tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            add_generation_prompt=True,
            tokenize=False,
            **case["arguments"],
        )
    except (TemplateError, RecursionError, TypeError, ValueError):
        return None
    return prompt


def main(folders: list[str]) -> None:
    request = json.load(sys.stdin.buffer)
    cases = request["cases"]
    results = []
    for folder in folders:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        expected = []
        for case in cases:
            prompt = tokenizer.apply_chat_template(
                case["messages"],
                add_generation_prompt=True,
                tokenize=False,
                **case["arguments"],
            )
            tokens = tokenizer.encode(prompt, add_special_tokens=False)
            expected.append({"prompt": prompt, "tokens": tokens})
        results.append(expected)
    if request["allows_append"]:
        ImmutableSandboxedEnvironment.is_safe_attribute = SandboxedEnvironment.is_safe_attribute
    tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
    templates = [
        [render(tokenizer, template, case) for case in request["template_cases"]] for template in request["templates"]
    ]
    json.dump({"models": results, "templates": templates}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1:])
