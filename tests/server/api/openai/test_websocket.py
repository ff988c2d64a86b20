import json
from collections import Counter, defaultdict

import trio
import trio_websocket

from tercet_server.api.common.websocket import MAX_REPLIES_PER_SOCKET
from tests.server.harness import answer, chat, endless, serving
from tests.support.transports import SOCKET, open_socket


async def test_one_socket_carries_many_replies_at_once_and_many_turns(server):
    bodies = {f"r{seed}": chat(seed=seed, max_tokens=60) for seed in range(5)}
    expected = {}
    for reply_id, body in bodies.items():
        [choice], _ = await answer(server.port, body)
        expected[reply_id] = choice["message"]["content"]
    async with open_socket(server.port) as socket:
        for _ in range(3):  # an id is free again once its reply has ended
            for reply_id, body in bodies.items():
                await socket.send(reply_id, body)
            deltas, done = defaultdict(list), {}
            while len(done) < len(bodies):
                message = await socket.receive()
                assert message["id"] not in done
                if message["type"] == "done":
                    done[message["id"]] = message
                else:
                    deltas[message["id"]].append(message["delta"])
            for reply_id, text in expected.items():
                assert deltas[reply_id][0] == {"role": "assistant", "content": ""}
                assert "".join(delta["content"] for delta in deltas[reply_id]) == text
                assert done[reply_id]["finish_reason"] == "length"
                assert done[reply_id]["usage"]["completion_tokens"] == 60


async def test_a_cancel_ends_only_its_reply_and_done_follows_the_release(loop, server):
    async with open_socket(server.port) as socket:
        for reply_id in "ab":
            await socket.send(reply_id, endless(n=2))
        while (await socket.receive())["id"] != "b":
            pass
        for reply_id, left in ("a", 2), ("b", 0):
            await socket.send(reply_id, kind="cancel")
            _, done = await socket.ending()
            assert (done["id"], done["finish_reason"]) == (reply_id, "cancelled")
            assert [choice["finish_reason"] for choice in done["choices"]] == ["cancelled"] * 2
            assert server.statistics.running == left
        assert server.statistics.blocks_held == 0


async def test_a_cancel_that_races_the_start_or_the_end_gives_exactly_one_done(server):
    endings = Counter()
    async with open_socket(server.port) as socket:
        for turn in range(80):
            await socket.send(turn, chat(max_tokens=3))
            await trio.sleep(turn % 20 * 0.001)
            await socket.send(turn, kind="cancel")
            await socket.send(turn, kind="cancel")
            _, done = await socket.ending()
            assert (done["type"], done["id"]) == ("done", turn)
            endings[done["finish_reason"]] += 1
    assert set(endings) <= {"cancelled", "length"}
    assert server.statistics.blocks_held == 0


async def test_a_bad_message_gets_an_error_and_the_socket_stays_open(server):
    def message(**fields):
        return json.dumps({"type": "chat", "id": "a"} | chat() | fields)

    async with open_socket(server.port) as socket:
        for data, reply_id, param in [
            ("{", None, None),
            ("[]", None, None),
            (b"", None, None),
            (b"\xff\xfe\xfd", None, None),
            (message(id=None), None, "id"),
            (message(id="x" * 999), None, "id"),
            (message(type=["chat"]), "a", "type"),
            (message(temperature=-1), "a", "temperature"),
            (message(model="other"), "a", "model"),
            (message(messages=[{"role": "user", "content": "x" * 40_000}]), "a", "messages"),
        ]:
            await socket.connection.send_message(data)
            error = await socket.receive()
            assert (error["type"], error["id"], error["error"]["param"]) == (
                "error",
                reply_id,
                param,
            )
        await socket.connection.send_message(message().encode())
        assert (await socket.ending())[1]["type"] == "done"


async def test_an_id_in_use_is_refused_without_ending_its_reply(server):
    async with open_socket(server.port) as socket:
        await socket.send("a", endless())
        await socket.send("a", chat())
        _, error = await socket.ending()
        assert (error["id"], error["error"]["param"]) == (None, "id")
        await socket.send("a", kind="cancel")
        assert (await socket.ending())[1]["finish_reason"] == "cancelled"


async def test_a_socket_has_a_limit_on_replies(tiny, steps):
    async with serving(tiny) as server, open_socket(server.port) as socket:
        with steps.held():
            for reply_id in range(MAX_REPLIES_PER_SOCKET + 1):
                await socket.send(reply_id, chat())
            error = await socket.receive()
    assert (error["id"], error["error"]["code"]) == (MAX_REPLIES_PER_SOCKET, "overloaded")


async def test_a_client_may_close_at_once(server):
    for _ in range(30):
        url = f"ws://127.0.0.1:{server.port}{SOCKET}"
        async with trio_websocket.open_websocket_url(url) as connection:
            pass
        assert connection.closed.code == 1000
