import gc
import mmap
import weakref

import pytest
import trio

from tercet_server.cli.garbage_collection import sweep


class Refused:
    def __init__(self, mebibytes):
        # Mapped, as malloc could reuse what other tests freed, and then memory would not grow.
        self.body = mmap.mmap(-1, mebibytes * 2**20, mmap.MAP_PRIVATE)
        for page in range(0, len(self.body), mmap.PAGESIZE):
            self.body[page] = 1
        self.cycle = self


@pytest.mark.parametrize(
    ("idle", "mebibytes", "freed"), [(True, 40, True), (False, 40, False), (False, 100, True)]
)
async def test_a_large_cycle_is_freed_though_python_sees_few_objects(
    autojump_clock, nursery, request, idle, mebibytes, freed
):
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    nursery.start_soon(sweep, lambda: idle)
    await trio.sleep(0.1)
    garbage = weakref.ref(Refused(mebibytes))
    await trio.sleep(1)
    assert (garbage() is None) == freed
