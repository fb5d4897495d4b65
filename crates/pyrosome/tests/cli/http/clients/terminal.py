"""Types at the chat command that its arguments give, in a pseudo-terminal."""

import os
import pty
import re
import signal
import sys
from pathlib import Path

LEFT, UP, INTERRUPT, END = "\x1b[D", "\x1b[A", "\x03", "\x04"
STYLE = re.compile("\x1b\\[\\d+m")
SPEED = r"\d+ tokens at [\d.]+/s, the first after [\d.]+ s; \d+ prompt tokens.* and \d+ from the cache"


def chat(turns: list[tuple[str, str]], last_keys: str = END) -> None:
    pid, terminal = pty.fork()
    if not pid:
        os.execve(sys.argv[1], sys.argv[1:], os.environ | {"TERM": "xterm"})
    for keys, expected in [("", "Type a message"), *turns]:
        os.write(terminal, keys.encode())
        shown = ""
        # Each prompt begins by turning bracketed paste on.
        while not re.search(f"{expected}.*\x1b\\[\\?2004h.*> ", STYLE.sub("", shown), re.DOTALL):
            shown += os.read(terminal, 4096).decode()
            print(repr(shown), file=sys.stderr)
    os.write(terminal, last_keys.encode())
    assert os.waitpid(pid, 0)[1] == 0


signal.alarm(120)
chat(
    [
        ("what\r", rf"Thinking\.\.\.\s+Let me see\.\s+\.\.\.done thinking\.\s+Pardon me.*{SPEED}"),
        (f"never sent{INTERRUPT}", ""),
        (f"helo{LEFT}l\r", f"Good morning to you.*{SPEED}"),
    ]
)
chat([(f"{UP}\r", f"Good morning to you.*{SPEED}")])
chat(
    [
        ("/help\r", "/set system TEXT.*/bye"),
        ("/hlep\r", "error: there is no command /hlep"),
        ('"""one\r\rtwo"""\r', "Three lines!"),
        ("and\r", "Three lines!"),
        ("/clear\r", "forgotten"),
        ("and\r", "Pardon me"),
        ('/set system """Be a\rpirate."""\r', r"Set\."),
        ("/set parameter temperature 0.1\r", r"Set\."),
        ("/set top_p 7\r", "error: top_p is unchanged: give a number from 0 to 1"),
        ("/show\r", r'name +puppet.*context +8192.*system +"Be a\\npirate\."\s+temperature +0\.1\s'),
        ("/show template\r", "add_generation_prompt"),
        ("/clear\r", "forgotten"),
        ("and\r", "Arr, matey"),
        ("/set nosystem\r", r"Set\."),
        ("/set nohistory\r", r"Set\."),
        ("a secret\r", "Pardon me"),
        ("/set max_tokens 2\r", r"Set\."),
        ("and\r", "before the answer began.*2 tokens"),
    ],
    "/bye\r",
)
history = Path(os.environ["PYROSOME_HOME"], "history").read_text()
assert "pirate" in history and "secret" not in history
