"""The store of responses: its bounds, its chains, and each tenant's share."""

import trio

from tercet_server.requests.store import Link, ResponseStore, StoredResponse


def response(size=1000, after=None):
    return StoredResponse(Link(after and after.conversation, b"x" * size), b"{}")


SIZE = response().size


def kept(store, tenant, keys):
    return [key for key in keys if store.get(tenant, key)]


async def test_it_is_bounded_and_expires(autojump_clock):
    store = ResponseStore(2 * SIZE, seconds=10)
    for key in "abc":
        store.put("", key, response())
        await trio.sleep(4)
    store.put("", "v", response(2 * SIZE))
    assert kept(store, "", "abcv") == ["b", "c"]
    await trio.sleep(3)
    assert kept(store, "", "abcv") == ["c"]
    await trio.sleep(10)
    store.put("other", "d", response())
    assert store.size == SIZE


async def test_a_tenant_evicts_its_own_and_takes_only_its_share_from_others():
    store, keys = ResponseStore(6 * SIZE, seconds=10), "0123456789"
    store.put("quiet", "0", response())
    store.put("quiet", "1", response())
    for key in keys:
        store.put("busy", key, response())
    assert (kept(store, "quiet", keys), kept(store, "busy", keys)) == ([*"01"], [*"6789"])
    for key in keys:
        store.put("late", key, response())
    store.put("late", "vast", response(3 * SIZE))
    assert [kept(store, t, keys) for t in ("quiet", "busy", "late")] == [[*"01"], [*"89"], [*"89"]]


async def test_a_chain_is_held_once_and_outlives_its_early_responses():
    store, last, length = ResponseStore(2**30, seconds=10), None, 5000
    for index in range(length):
        store.put("", str(index), last := response(after=last))
    assert store.size == length * SIZE
    for index in range(length - 1):
        store.remove("", str(index))
    assert store.size == last.size
    assert len([*store.get("", str(length - 1)).conversation]) == length
    store.remove("", str(length - 1))
    assert store.size == 0
    store.put("", "begun before that", late := response(after=last))
    assert store.size == late.size
