"""Whether the start of a reply leaves the model inside its reasoning."""

from tercet_engine.types.reasoning import ReasoningTags


def is_reasoning_after(reply: str, tags: ReasoningTags) -> bool:
    opened = tags.begun or reply.lstrip().startswith(tags.opening.lstrip())
    return opened and tags.closing not in reply
