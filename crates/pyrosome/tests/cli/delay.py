"""delay.py MILLISECONDS [GIGABITS]: joins two new TUN interfaces, `near` and `far`, until standard input closes.

Not every kernel has netem.
"""

import collections
import contextlib
import fcntl
import os
import select
import struct
import sys
import time

TUNSETIFF = 0x400454CA
TUN_WITHOUT_HEADERS = 0x1001
MAX_PACKETS = 10_000


def interface(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name, TUN_WITHOUT_HEADERS))
    return device


near, far = interface(b"near"), interface(b"far")
delay, gigabits = float(sys.argv[1]) / 1000, float([*sys.argv, "inf"][2])
# A short delay needs a punctual relay.
with contextlib.suppress(PermissionError):
    if delay < 0.001:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
print("ready", flush=True)
# By the device that they go to: packets with the times that they arrive, and when the wire is free again.
under_way = {device: collections.deque(maxlen=MAX_PACKETS) for device in (near, far)}
free = dict.fromkeys(under_way, 0)
while True:
    wait = min((max(0, queue[0][0] - time.monotonic()) for queue in under_way.values() if queue), default=None)
    readable = select.select([sys.stdin, near, far], [], [], wait)[0]
    if sys.stdin in readable:
        break
    for device in readable:
        try:
            target, packet = far if device == near else near, os.read(device, 65536)
        except OSError:
            # The interface has gone with its namespace.
            sys.exit()
        free[target] = max(free[target], time.monotonic()) + len(packet) * 8e-9 / gigabits
        under_way[target].append((free[target] + delay, packet))
    for device, queue in under_way.items():
        while queue and queue[0][0] <= time.monotonic():
            # That end may not be up yet.
            with contextlib.suppress(OSError):
                os.write(device, queue.popleft()[1])
