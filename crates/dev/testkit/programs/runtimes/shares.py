"""Shares its time between `first` and `second`, and prints the CPU time of each and its own wall time.

Its arguments are a way of doing that, and how many rounds. A round takes about 10 ms.
"""

import asyncio
import ctypes
import sys
import threading
import time
from collections.abc import Callable

spent = {"first": 0.0, "second": 0.0}


def count(turns: int) -> int:
    total = 0
    for turn in range(turns):
        total += turn * turn  # the hot line
    return total


def timed(name: str, work: Callable[[], object]) -> None:
    before = time.thread_time()
    work()
    spent[name] += time.thread_time() - before


def first() -> None:
    count(150_000)


def second() -> None:
    # The interpreter calls C, which calls the interpreter.
    sorted(range(500), key=lambda _: count(100))


def pure(rounds: int) -> None:
    for _ in range(rounds):
        timed("first", first)
        timed("second", second)


def arrays(rounds: int) -> None:
    import numpy

    numbers = numpy.random.default_rng(1).random(300_000)

    def first() -> None:
        numpy.sort(numbers)

    def second() -> None:
        numpy.sin(numbers * 50).sum()

    for _ in range(2 * rounds):
        timed("first", first)
        timed("second", second)


def threads(rounds: int) -> None:
    def repeat(name: str, work: Callable[[], None]) -> None:
        for _ in range(rounds):
            timed(name, work)

    workers = [threading.Thread(target=repeat, args=job) for job in (("first", first), ("second", second))]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def tasks(rounds: int) -> None:
    async def repeat(name: str, work: Callable[[], None]) -> None:
        for _ in range(rounds):
            timed(name, work)
            await asyncio.sleep(0)

    async def both() -> None:
        await asyncio.gather(repeat("first", first), repeat("second", second))

    asyncio.run(both())


def alternating(rounds: int) -> None:
    """Each calls one C function for 50 us, which does its work in a function for that caller."""
    library = ctypes.CDLL("./libturns.so")

    def take_turn(which: int) -> None:
        library.take_turn(which, 50)

    def first() -> None:
        take_turn(0)

    def second() -> None:
        take_turn(1)

    before = time.thread_time()
    for _ in range(100 * rounds):
        first()
        second()
    spent["first"] = spent["second"] = (time.thread_time() - before) / 2


began = time.monotonic()
globals()[sys.argv[1]](int(sys.argv[2]))
print(spent["first"], spent["second"], time.monotonic() - began)
