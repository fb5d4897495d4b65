"""Runs one real agent against the model of `real_agents.rs`, set up as docs/guides/coding-agent.md says."""

import base64
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

NAME, NODE, MODULES, LOGS = sys.argv[1], sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4])
CONTEXT = 131072
DOT = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
SUM, BLIND, OTHERWISE = "The sum has come back.", "Pictures are beyond me.", "Duly noted."

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("the agents run only in a network namespace with nothing but loopback")


class Relay:
    """Stands between the agent and the node, and keeps what passes either way."""

    def __init__(self):
        self.server, self.traffic = socket.create_server(("127.0.0.1", 0)), bytearray()
        self.url = f"http://127.0.0.1:{self.server.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        while True:
            agent, node = self.server.accept()[0], socket.create_connection(NODE.split(":"))
            for ends in [(agent, node), (node, agent)]:
                threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                self.traffic += data
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


def codex(session, flags):
    (session.home / ".codex").mkdir(exist_ok=True)
    (session.home / ".codex/config.toml").write_text(f"""
        model = "coder"
        model_provider = "pyrosome"
        model_context_window = {CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        features.plugins = false

        [model_providers.pyrosome]
        name = "Pyrosome"
        base_url = "{session.relay.url}/v1"
        wire_api = "responses"
        env_key = "PYROSOME_API_KEY"
    """)
    resume = ["resume", "--last"] if session.has_begun else []
    return ["exec", "--skip-git-repo-check", *flags, *resume, "-"], {"CODEX_OSS_BASE_URL": f"{session.relay.url}/v1"}


def claude(session, flags):
    return ["--print", "--allowedTools=Bash,Read", *flags, *["--continue"] * session.has_begun], {
        "ANTHROPIC_BASE_URL": session.relay.url,
        "ANTHROPIC_AUTH_TOKEN": "unused",
        "ANTHROPIC_MODEL": "coder",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }


def opencode(session, flags):
    # Without the modalities it would hold the image back itself.
    model = {"limit": {"context": CONTEXT, "output": 16384}}
    model["modalities"] = {"input": ["text", "image"], "output": ["text"]}
    options = {"baseURL": f"{session.relay.url}/v1", "apiKey": "{env:PYROSOME_API_KEY}"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"coder": model}}
    settings = {"model": "pyrosome/coder", "provider": {"pyrosome": provider}}
    (session.work / "opencode.json").write_text(json.dumps(settings))
    offline = {f"OPENCODE_DISABLE_{name}": "1" for name in ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS"]}
    return ["run", *flags, *["--continue"] * session.has_begun], offline | {"npm_config_offline": "true"}


SET_UP, PROGRAM = {
    "codex": (codex, "@openai/codex-linux-*/vendor/*/bin/codex"),
    "claude": (claude, "@anthropic-ai/claude-code-linux-*/claude"),
    "opencode": (opencode, "opencode-linux-*/bin/opencode"),
}[NAME]


class Session:
    def __init__(self, folder):
        self.home, self.work = folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        self.relay, self.has_begun, self.transcript = Relay(), False, ""

    def run(self, arguments, settings, text=""):
        program = min(MODULES.glob(PROGRAM), key=lambda path: len(str(path)))
        environment = {"PATH": os.environ["PATH"], "HOME": self.home, "TMPDIR": self.home, "PYROSOME_API_KEY": "unused"}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        agent = subprocess.Popen(
            [program, *arguments], cwd=self.work, env=environment | settings, text=True, start_new_session=True, **pipes
        )
        try:
            output, errors = agent.communicate(text, timeout=300)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(agent.pid, signal.SIGKILL)
        self.transcript += f"> {text:.80}\n{errors[-2000:]}{output}\n"
        return output

    def say(self, text, *flags):
        output = self.run(*SET_UP(self, flags), text)
        self.has_begun = True
        return output

    def expect(self, text, answer, *flags):
        assert answer in self.say(text, *flags), f"{text!r} is not answered with {answer!r}"

    def has_passed(self, *texts):
        return any(text.encode() in self.relay.traffic for text in texts)


def tool_call(session):
    session.expect("Work out the sum.", SUM)


def image_from_a_tool(session):
    (session.work / "dot.png").write_bytes(base64.b64decode(DOT))
    session.expect("Look at the dot.", BLIND)
    assert session.has_passed(DOT[:11]), "no image was sent"
    session.expect("Work out the sum.", SUM)


def image_from_the_user(session):
    (session.work / "dot.png").write_bytes(base64.b64decode(DOT))
    if NAME == "claude":
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DOT}}
        message = {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}
        flags = ["--input-format=stream-json", "--output-format=stream-json", "--verbose"]
        session.say(json.dumps({"type": "user", "message": message}), *flags)
    else:
        session.say("What is this?", "--image=dot.png" if NAME == "codex" else "--file=dot.png")
    assert session.has_passed("which is not supported"), "it was not refused"
    # Claude Code takes the image out of its history, and the others resend it.
    session.expect("Go on.", OTHERWISE if NAME == "claude" else BLIND)


def overflow(session):
    # Agents reckon four bytes to a token, and this model one. So they see no need to shorten their history in time.
    session.say("First: " + "zzzzzzzzz " * 3200)
    session.say("Second: " + "zzzzzzzzz " * 7600)
    assert session.has_passed('"code":"context_length_exceeded"', '"message":"prompt is too long'), "all of it fitted"
    if NAME == "codex":
        # It tells the user and waits. The limit does what /compact does in its terminal.
        assert "ran out of room" in session.transcript, "it did not understand the overflow"
        session.expect("Go on.", OTHERWISE, "--config=model_auto_compact_token_limit=1000")
    session.expect("Work out the sum.", SUM)


def as_ollama(session):
    session.expect("Work out the sum.", SUM, "--oss", "--local-provider=ollama", "--model=gpt-oss:20b")
    assert session.has_passed("GET /api/version"), "it did not take the node for Ollama"


def tool_search(session):
    session.expect("Fetch a page.", "Loaded.", "--model=searcher")
    counts = re.findall(rb'"input_tokens":(\d+),"cache_read_input_tokens":(\d+)', session.relay.traffic)
    assert int(counts[-1][1]) >= sum(map(int, counts[0])), "the prompt before the search did not stay cached"


def version(session):
    print(session.run(["--version"], SET_UP(session, [])[1]).strip())


failures = 0
LOGS.mkdir(parents=True, exist_ok=True)
own = {"codex": [as_ollama], "claude": [tool_search], "opencode": []}[NAME]
for trial in [version, tool_call, image_from_a_tool, image_from_the_user, overflow, *own]:
    with tempfile.TemporaryDirectory() as folder:
        session, log = Session(Path(folder)), LOGS / f"{NAME}-{trial.__name__}.log"
        try:
            trial(session)
            print(f"{NAME}, {trial.__name__}: ok", flush=True)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            failures += 1
            print(f"{NAME}, {trial.__name__}: FAILED: {error}; see {log}", flush=True)
        log.write_bytes(session.transcript.encode() + session.relay.traffic)
sys.exit(failures)
