"""Collects garbage when memory grows.

Python does so by the count of objects, not by their size. A request that ends in an exception is
left in a cycle with it, so a few large ones could hold gigabytes for a long time.
"""

import gc
from collections.abc import Callable

import psutil
import trio

_LOOK_SECONDS = 0.5
_GROWTH_WHILE_BUSY = 64 * 2**20  # a collection holds up every stream for a moment
_GROWTH_WHILE_IDLE = 2 * 2**20


async def sweep(is_idle: Callable[[], bool]) -> None:
    process = psutil.Process()
    busy_floor = idle_floor = process.memory_info().rss
    while True:
        await trio.sleep(_LOOK_SECONDS)
        idle, memory = is_idle(), process.memory_info().rss
        if memory > (idle_floor + _GROWTH_WHILE_IDLE if idle else busy_floor + _GROWTH_WHILE_BUSY):
            gc.collect()
            busy_floor = memory = process.memory_info().rss
            idle_floor = memory if idle else idle_floor
        busy_floor, idle_floor = min(busy_floor, memory), min(idle_floor, memory)
