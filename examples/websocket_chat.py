"""Ask two questions on one WebSocket, and cancel one of them half way.

python examples/websocket_chat.py [ws://127.0.0.1:8000/v1/chat/ws]
"""

import json
import sys

import trio
from trio_websocket import open_websocket_url

QUESTIONS = {
    "capital": "What is the capital of France?",
    "story": "Write a very long story about a lighthouse.",
}


async def main(url: str = "ws://127.0.0.1:8000/v1/chat/ws") -> None:
    async with open_websocket_url(url) as socket:
        for name, question in QUESTIONS.items():
            messages = [{"role": "user", "content": question}]
            chat = {"type": "chat", "id": name, "messages": messages, "temperature": 0}
            await socket.send_message(json.dumps(chat))

        replies = dict.fromkeys(QUESTIONS, "")
        while replies:
            match json.loads(await socket.get_message()):
                case {"type": "delta", "id": name, "delta": delta}:
                    replies[name] += delta["content"]
                    if name == "story" and len(replies[name]) > 60:
                        await socket.send_message(json.dumps({"type": "cancel", "id": name}))
                case {"type": "done", "id": name, "finish_reason": reason}:
                    print(f"{name} ({reason}): {replies.pop(name)}")
                case {"type": "error", "error": error}:
                    print(error["message"], file=sys.stderr)
                    return


trio.run(main, *sys.argv[1:])
