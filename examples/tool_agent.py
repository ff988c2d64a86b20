"""An agent that calls tools until it can answer, with the `openai` package.

tercet serve HuggingFaceTB/SmolLM2-1.7B-Instruct    # smaller models seldom call a tool unasked
python examples/tool_agent.py ["A question" [BASE_URL]]
"""

import json
import sys

import openai
from pydantic import BaseModel

STOCK = {"apples": 12, "pears": 0, "plums": 40}


class CountStock(BaseModel):
    """Look up how many of a fruit the shop has in stock."""

    fruit: str

    def run(self) -> str:
        return f"{STOCK.get(self.fruit.lower(), 0)} {self.fruit}"


class Multiply(BaseModel):
    """Multiply two numbers."""

    a: float
    b: float

    def run(self) -> str:
        return f"{self.a * self.b:g}"


TOOLS = {"count_stock": CountStock, "multiply": Multiply}


def main(
    question: str = "How many plums are in stock?", url: str = "http://127.0.0.1:8000/v1"
) -> None:
    client = openai.OpenAI(base_url=url, api_key="unused")
    model = client.models.list().data[0].id
    # These tools are `strict`, so the server constrains the arguments to each class's schema.
    tools = [openai.pydantic_function_tool(tool, name=name) for name, tool in TOOLS.items()]
    messages = [{"role": "user", "content": question}]
    # Force a tool call on the first turn, and a text answer on the last.
    for choice in "required", "auto", "auto", "none":
        reply = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=False,
            temperature=0,
            max_tokens=200,
        )
        messages.append(message := reply.choices[0].message)
        if not message.tool_calls:
            print(message.content)
            return
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments)).run()
            print(f"{call.function.name}({call.function.arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    main(*sys.argv[1:])
