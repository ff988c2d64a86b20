"""Lists a stored response's input. The items are made again from what the model was given."""

import json
from typing import Literal

from pydantic import BaseModel, Field

from tercet_server.api.common.content import texts_and_urls
from tercet_server.api.common.rendering import Json, encode
from tercet_server.http.errors import invalid
from tercet_server.requests.store import StoredResponse


class Page(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def of(self, response_id: str, stored: StoredResponse) -> bytes:
        links = stored.conversation.earlier or ()  # the last has its reply
        entries = [entry for link in links for entry in json.loads(link)["entries"]]
        prefix = response_id.replace("resp_", "item_")
        by_id = {f"{prefix}_{index}": entry for index, entry in enumerate(entries)}
        ids = [*by_id] if self.order == "asc" else [*reversed(by_id)]
        if self.after and self.after not in by_id:
            raise invalid(f"after: {self.after!r:.100} is not one of its items", "after")
        rest = ids[ids.index(self.after) + 1 :] if self.after else ids
        shown = rest[: self.limit]
        data = [{"id": each, "status": "completed", **_item(by_id[each])} for each in shown]
        ends = {"first_id": shown[0], "last_id": shown[-1]} if shown else {}
        return encode({"object": "list", "data": data, "has_more": shown != rest, **ends})


def _item(entry: Json) -> Json:
    """From one of a `Transcript`'s entries."""
    match entry:
        case {"reasoning": text}:
            content = [{"type": "reasoning_text", "text": text}]
            return {"type": "reasoning", "summary": [], "content": content}
        case {"call": {"id": call_id, "function": {"name": name, "arguments": given}}}:
            arguments = given if isinstance(given, str) else encode(given).decode()
            return {
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": arguments,
            }
        case {"role": "tool", "id": call_id, "content": text}:
            output = _parts(text) if len(texts_and_urls(text)) > 1 else text
            return {"type": "function_call_output", "call_id": call_id, "output": output}
        case {"role": "assistant", "content": text}:
            part = {"type": "output_text", "text": text, "annotations": []}
            return {"type": "message", "role": "assistant", "content": [part]}
    return {"type": "message", "role": entry["role"], "content": _parts(entry["content"])}


def _parts(content: str) -> list[Json]:
    return [
        {"type": "input_image", "image_url": each, "detail": "auto"}
        if index % 2
        else {"type": "input_text", "text": each}
        for index, each in enumerate(texts_and_urls(content))
        if each
    ]
