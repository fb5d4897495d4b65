"""Prints transformers' prompts, without tools and with them, for each checkpoint in a folder."""

import json
import sys
from pathlib import Path

# transformers starts several times sooner without it.
sys.modules["torch"] = None  # type: ignore[assignment]

from transformers import PreTrainedTokenizerFast  # noqa: E402

prompts = {}
for folder in filter(Path.is_dir, Path(sys.argv[1]).iterdir()):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    prompts[folder.name] = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hi"}], tools=tools, add_generation_prompt=True, tokenize=False
        )
        for tools in (None, json.loads(sys.argv[2]))
    ]
print(json.dumps(prompts))
