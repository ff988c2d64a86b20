"""A snapshot of a growing reply that takes constant time to make."""

from dataclasses import dataclass


@dataclass(slots=True)
class TokenView:
    """The first `length` tokens of a list that is only ever appended to, and then `extra`."""

    tokens: list[int]
    length: int
    extra: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.length + len(self.extra)

    def followed_by(self, *token_ids: int) -> "TokenView":
        return TokenView(self.tokens, self.length, self.extra + token_ids)

    def to_list(self) -> list[int]:
        return [*self.tokens[: self.length], *self.extra]
