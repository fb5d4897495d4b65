"""Prints transformers' prompt and tokens for each conversation on standard input."""

import json
import sys

from transformers import AutoTokenizer


def main(folders: list[str]) -> None:
    cases = json.load(sys.stdin.buffer)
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
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1:])
