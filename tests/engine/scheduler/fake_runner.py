"""A runner with no model, whose tokens depend on everything that its caches really hold."""

from tercet_engine import Sampling
from tercet_engine.runtime.speculation import Drafter
from tercet_engine.scheduler.cost_model import CostModel
from tercet_engine.types.plan import (
    CacheGroups,
    ChunkResult,
    Failure,
    Offer,
    Output,
    Request,
    StepResult,
    Token,
)

END = 0
FULL = CacheGroups()
FREE_ROWS = CostModel(overhead=1, per_row=0, read_dense=0)
_VOCABULARY = 23
_SPOILED = -2


def make_request(
    request_id, prompt, max_tokens, *, ends=False, group=None, scores=False, images=()
):
    end_tokens = frozenset([END] if ends else [])
    group = request_id if group is None else group
    sampling = Sampling(echo=scores, logprobs=0 if scores else None)
    request = request_id, tuple(prompt), max_tokens, end_tokens, sampling, 0, group
    return Request(*request, extra_keys=tuple(images), atomic_spans=tuple(s for s, _ in images))


class _Model:
    """One sequence's keys and values for each group, and its recurrent state.

    Like real ones, each new entry depends on the token and on all that its row can read.
    """

    def __init__(self, request, groups):
        self.entries = [[] for _ in groups.windows]
        self.state = (0,) * groups.state_blocks
        self.position = 0
        self._images, self._windows = request.extra_keys, groups.windows

    def feed(self, token):
        """Returns the row's hidden state."""
        at = self.position
        pixels = [int.from_bytes(digest) for span, digest in self._images if at in span]
        read = [
            tuple(entries[max(at - window + 1, 0) if window else 0 :])
            for entries, window in zip(self.entries, self._windows, strict=True)
        ]
        hidden = hash((token, at, *pixels, *read, self.state))
        for group, entries in enumerate(self.entries):
            entries.append(hash((hidden, group)))
        self.state = tuple(hash((hidden, -3 - part)) for part in range(len(self.state)))
        self.position += 1
        return hidden


def expected_scores(request, groups=FULL):
    """Each token of the prompt, with the hidden state that predicts it in place of its logprob."""
    model = _Model(request, groups)
    hidden = map(model.feed, request.prompt[:-1] if request.sampling.echo else ())
    return [Token(*pair) for pair in zip(request.prompt[1:], hidden, strict=False)]


def expected_reply(request, groups=FULL):
    model, reply = _Model(request, groups), []
    *_, hidden = map(model.feed, request.prompt)
    while len(reply) < request.max_tokens and not request.end_tokens.intersection(reply):
        reply.append(hidden % _VOCABULARY)
        hidden = model.feed(reply[-1])
    return reply


class Oracle(Drafter):
    """A drafter that knows the reply, but is wrong or silent at some positions."""

    def __init__(self, groups=FULL):
        self._groups = groups
        self._replies = {}

    def offer(self, decode, batch_size):
        return Offer([0.8] * decode.max_drafts if len(self._rest(decode)) % 4 else [])

    def propose(self, decodes):
        return {each.request.id: self._rest(each)[: each.max_drafts] for each in decodes}

    def _rest(self, decode):
        if (key := decode.request.id) not in self._replies:
            reply = enumerate(expected_reply(decode.request, self._groups))
            self._replies[key] = [token + (place % 5 == 4) for place, token in reply] + [1] * 9
        return self._replies[key][len(decode.output) :]


def blocks_written(chunk, block_size):
    tables = [table[chunk.start // block_size :] for table in chunk.tables]
    return [block for blocks in (*tables, *(slot for _, slot in chunk.saves)) for block in blocks]


def blocks_read(chunk, groups, block_size):
    """Those that hold something from before the chunk."""
    blocks = list(chunk.state)
    for table, window in zip(chunk.tables, groups.windows, strict=True):
        first = max(chunk.start - window + 1, 0) if window else 0
        blocks += table[first // block_size : -(-chunk.start // block_size)]
    return blocks


def commit(scheduler, plan, results):
    """Takes and gives one result for each request, whether or not it was a plain decode."""
    plain = [results[request.id] for request in plan.decodes.requests]
    plain = [each if isinstance(each, Failure) else each.tokens[0].id for each in plain]
    chunks = {c.request.id: results[c.request.id] for c in plan.chunks if c.request.id in results}
    outputs, tokens = scheduler.commit(plan, StepResult(chunks, plain))
    assert tokens.keys().isdisjoint(output.request_id for output in outputs)
    return [*outputs, *(Output(key, ChunkResult([Token(t)]), None) for key, t in tokens.items())]


class FakeRunner:
    """All kinds of cache share one memory, so a block that is used twice changes the tokens."""

    def __init__(self, block_size, groups=FULL):
        self._block_size = block_size
        self._groups = groups
        self._memory = {}
        self._sampled = {}  # by the step before

    def compute(self, plan):
        # As in a real step, every place is claimed before any is read.
        self.spoil(plan)
        result = {}
        for chunk in plan:
            hidden = self._forward(chunk)
            if chunk.logit_rows:
                rows = hidden[-chunk.logit_rows :]
                result[chunk.request.id] = ChunkResult(
                    [Token(row % _VOCABULARY) for row in rows[len(chunk.scored) :]],
                    [Token(*pair) for pair in zip(chunk.scored, rows, strict=False)],
                )
        self._sampled = dict(result)
        return result

    def spoil(self, plan):
        """What a step that fails half way may leave behind."""
        for chunk in plan:
            for table in chunk.tables:
                for position in range(chunk.start, chunk.start + chunk.rows):
                    self._memory[self._place(table, position)] = _SPOILED
            for _, slot in chunk.saves:
                self._save(slot, [_SPOILED] * len(slot))

    def lose_memory(self):
        self._memory.clear()

    def _forward(self, chunk):
        model, end = _Model(chunk.request, self._groups), chunk.start + chunk.rows
        for span in chunk.request.atomic_spans:
            assert not span.start < end < span.stop
        model.position = chunk.start
        tables = zip(model.entries, chunk.tables, self._groups.windows, strict=True)
        for entries, table, window in tables:
            first = max(chunk.start - window + 1, 0) if window else 0
            places = (self._place(table, position) for position in range(first, chunk.start))
            entries += [None] * first + [self._memory.get(place, -1) for place in places]
        assert len(chunk.state) == (self._groups.state_blocks if chunk.start else 0)
        if chunk.state:
            model.state = tuple(map(self._load, chunk.state))
        tokens, hidden, saves = chunk.token_ids, [], dict(chunk.saves)
        assert [rows for rows, _ in chunk.saves] == sorted(saves)
        if chunk.has_placeholder:
            tokens = [self._sampled[chunk.request.id].tokens[-1].id]
        for token in *tokens, *chunk.drafts:
            hidden.append(model.feed(token))
            for entries, table in zip(model.entries, chunk.tables, strict=True):
                self._memory[self._place(table, model.position - 1)] = entries[-1]
            if slot := saves.pop(len(hidden), None):
                self._save(slot, model.state)
        assert not saves
        return hidden

    def _place(self, table, position):
        index, offset = divmod(position, self._block_size)
        assert table[index] >= 0
        return table[index], offset

    def _save(self, slot, state):
        for block, part in zip(slot, state, strict=True):
            self._memory.update({(block, offset): part for offset in range(self._block_size)})

    def _load(self, block):
        parts = {self._memory.get((block, offset), -1) for offset in range(self._block_size)}
        return parts.pop() if len(parts) == 1 else _SPOILED
