"""Use the engine without a server: two concurrent requests, one of them cancelled by a timeout.

python examples/engine_library.py [MODEL]
"""

import sys

import trio

from tercet_engine import Chat, Engine, Sampling, open_engine


async def answer(engine: Engine, question: str) -> None:
    chat = Chat([{"role": "user", "content": question}])
    async with engine.generate(chat, Sampling(temperature=0)) as stream:
        print("".join([piece.text async for piece in stream]))


async def generate_until_timeout(engine: Engine, seconds: float) -> None:
    with trio.move_on_after(seconds):
        async with engine.generate("The sky is", Sampling(ignore_eos=True)) as stream:
            async for _ in stream:
                pass
    print(f"Stopped after {stream.usage.completion_tokens} tokens.")


async def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    async with open_engine(model) as engine:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(answer, engine, "What is the capital of France?")
            nursery.start_soon(generate_until_timeout, engine, 2)
        print(f"KV blocks still held: {engine.statistics().blocks_held}")


trio.run(main, *sys.argv[1:])
