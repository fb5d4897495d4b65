"""Stands in for a coding agent: reads its settings where that agent does, and sends one request in its dialect.

`scripts/agents` runs the real ones.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request, urlopen

import tomllib

MESSAGES = [{"role": "user", "content": "Hello"}]


class Connection(NamedTuple):
    url: str
    key: str
    model: str
    context: int


def claude() -> Connection:
    names = ["ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_MODEL", "CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
    url, key, model, context = (os.environ[name] for name in names)
    return Connection(f"{url}/v1", key, model, int(context))


def codex() -> Connection:
    if "--oss" in sys.argv:
        model, setting = (sys.argv[sys.argv.index(flag) + 1] for flag in ["-m", "-c"])
        return Connection(os.environ["CODEX_OSS_BASE_URL"], "", model, tomllib.loads(setting)["model_context_window"])
    config = tomllib.loads((Path.home() / ".codex/config.toml").read_text())
    provider = config["model_providers"][config["model_provider"]]
    key = os.environ[provider["env_key"]]
    return Connection(provider["base_url"], key, config["model"], config["model_context_window"])


def opencode() -> Connection:
    config = json.loads(Path("opencode.json").read_text())
    name, model = config["model"].split("/")
    options, models = (config["provider"][name][field] for field in ["options", "models"])
    key = os.environ[options["apiKey"].removeprefix("{env:").removesuffix("}")]
    return Connection(options["baseURL"], key, model, models[model]["limit"]["context"])


read_settings, route, body = {
    "claude": (claude, "messages", {"messages": MESSAGES, "max_tokens": 100}),
    "codex": (codex, "responses", {"input": "Hello"}),
    "opencode": (opencode, "chat/completions", {"messages": MESSAGES}),
}[sys.argv[1]]
connection = read_settings()


def ask(route: str, body: dict[str, Any] | None = None) -> Any:
    data = body and json.dumps(body).encode()
    request = Request(f"{connection.url}/{route}", data, {"Authorization": f"Bearer {connection.key}"})
    with urlopen(request, timeout=100) as response:
        return json.load(response)


contexts = {model["id"]: model["context_length"] for model in ask("models")["data"]}
assert contexts[connection.model] == connection.context, contexts
answer = ask(route, body | {"model": connection.model})
assert "Air scatters blue light" in json.dumps(answer), answer
