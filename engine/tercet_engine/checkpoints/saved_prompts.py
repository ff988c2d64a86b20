"""An embedder's saved prompts: the texts that sentence-transformers puts before its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from tercet_engine.types.errors import InvalidRequestError

# What checkpoints, and the clients of Voyage, NVIDIA, Cohere, Jina and Gemini, call the two sides
# of a search.
_QUERY = "query", "search_query", "retrieval.query", "retrieval_query"
_DOCUMENT = (
    *("document", "passage", "corpus"),
    *("search_document", "retrieval.passage", "retrieval_document"),
)


@dataclass(frozen=True)
class SavedPrompts:
    by_name: Mapping[str, str]
    """As in sentence-transformers, `query` and `document` are always there, if only empty."""
    default: str

    def choose(self, prompt_name: str | None, input_type: str | None) -> str:
        chosen = set()
        if prompt_name is not None:
            chosen.add(self._named(prompt_name, "prompt_name"))
        if input_type is not None:
            chosen.add(self._for_type(input_type))
        if len(chosen) > 1:
            problem = "input_type and prompt_name choose different prompts: send only one"
            raise InvalidRequestError(problem, "input_type")
        return chosen.pop() if chosen else self.default

    def _for_type(self, name: str) -> str:
        """The prompt of that name, or else the model's for the same side of a search, if any."""
        if prompt := self.by_name.get(name):
            return prompt
        saved = {key.lower(): prompt for key, prompt in self.by_name.items() if prompt}
        spelling = name.strip().lower()
        for side in _QUERY, _DOCUMENT:
            if spelling in side:
                return next(filter(None, map(saved.get, (spelling, *side))), "")
        return saved.get(spelling) or self._named(name, "input_type")

    def _named(self, name: str, param: str) -> str:
        if name not in self.by_name:
            problem = f"{param} must name one of this model's prompts, not {name!r:.100}"
            raise InvalidRequestError(f"{problem}: {', '.join(self.by_name)}", param)
        return self.by_name[name]
