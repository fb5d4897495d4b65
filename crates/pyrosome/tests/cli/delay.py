"""delay.py MILLISECONDS: joins two new TUN interfaces, `near` and `far`, until standard input closes.

Not every kernel has netem.
"""

import collections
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
print("ready", flush=True)
under_way = collections.deque(maxlen=MAX_PACKETS)
while True:
    wait = max(0, under_way[0][0] - time.monotonic()) if under_way else None
    readable = select.select([sys.stdin, near, far], [], [], wait)[0]
    if sys.stdin in readable:
        break
    for device in readable:
        due = time.monotonic() + int(sys.argv[1]) / 1000
        under_way.append((due, far if device == near else near, os.read(device, 65536)))
    while under_way and under_way[0][0] <= time.monotonic():
        _, device, packet = under_way.popleft()
        try:
            os.write(device, packet)
        except OSError:
            continue  # That end is not up yet.
