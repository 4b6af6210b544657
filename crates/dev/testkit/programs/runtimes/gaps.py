"""Reads the clock for two seconds, and prints the share of that time in which it did not get to."""

import time

LEAST_GAP_NS = 3000


def lost_share() -> float:
    first = last = time.monotonic_ns()
    lost = 0
    while last - first < 2_000_000_000:
        now = time.monotonic_ns()
        if now - last > LEAST_GAP_NS:
            lost += now - last
        last = now
    return lost / (last - first)


print(lost_share())
