"""Types at the chat command that its arguments give, in a pseudo-terminal."""

import os
import pty
import re
import signal
import sys

LEFT, UP, INTERRUPT, END = "\x1b[D", "\x1b[A", "\x03", "\x04"
STYLE = re.compile("\x1b\\[\\d+m")
SPEED = r"\d+ tokens at [\d.]+/s, the first after [\d.]+ s; \d+ prompt tokens.* and \d+ from the cache"


def chat(turns):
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
    os.write(terminal, END.encode())
    assert os.waitpid(pid, 0)[1] == 0


signal.alarm(120)
chat(
    [
        ("what\r", f"Let me see.*Pardon me.*{SPEED}"),
        (f"never sent{INTERRUPT}", ""),
        (f"helo{LEFT}l\r", f"Good morning to you.*{SPEED}"),
    ]
)
chat([(f"{UP}\r", f"Good morning to you.*{SPEED}")])
