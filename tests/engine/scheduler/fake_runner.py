"""A runner with no model, whose tokens depend on everything that its KV cache really holds."""

from tercet_engine import Sampling
from tercet_engine.types.plan import ChunkResult, Request, Token

END = 0
_VOCABULARY = 23


def make_request(request_id, prompt, max_tokens, *, ends=False, group=None, scores=False):
    end_tokens = frozenset([END] if ends else [])
    group = request_id if group is None else group
    sampling = Sampling(echo=scores, logprobs=0)
    return Request(request_id, tuple(prompt), max_tokens, end_tokens, sampling, 0, group)


def _entry(earlier, token):
    """Like a real key and value, it depends on the token and on all entries before it."""
    return hash((*earlier, token))


def expected_scores(request):
    """Each token of the prompt, with the entry that predicts it in place of its logprob."""
    entries = []
    for token in request.prompt[:-1] if request.sampling.echo else ():
        entries.append(_entry(entries, token))
    return [Token(*pair) for pair in zip(request.prompt[1:], entries, strict=False)]


def expected_reply(request):
    entries, reply = [], []
    for token in request.prompt:
        entries.append(_entry(entries, token))
    while len(reply) < request.max_tokens and not request.end_tokens.intersection(reply):
        reply.append(entries[-1] % _VOCABULARY)
        entries.append(_entry(entries, reply[-1]))
    return reply


class Oracle:
    """A drafter that knows the reply, but is wrong or silent at some positions."""

    def __init__(self, request):
        reply = expected_reply(request)
        self._reply = [token + (place % 5 == 4) for place, token in enumerate(reply)] + [1] * 9

    def propose(self, output, limit):
        rest = self._reply[len(output) :]
        return rest[: max(0, limit)] if len(rest) % 4 else []


class FakeRunner:
    def __init__(self, block_size):
        self._block_size = block_size
        self._slots = {}
        self._sampled = {}  # by the step before

    def _places(self, chunk):
        positions = range(chunk.start + chunk.rows)
        return [(chunk.tables[0][p // self._block_size], p % self._block_size) for p in positions]

    def compute(self, plan):
        # As in a real step, every slot is claimed before any is read.
        self.spoil(plan)
        result = {}
        for chunk in plan:
            places = self._places(chunk)
            entries = [self._slots.get(place, -1) for place in places[: chunk.start]]
            tokens = chunk.token_ids
            if chunk.has_placeholder:
                tokens = [self._sampled[chunk.request.id].tokens[-1].id]
            for token, place in zip([*tokens, *chunk.drafts], places[chunk.start :], strict=True):
                entries.append(_entry(entries, token))
                self._slots[place] = entries[-1]
            if chunk.logit_rows:
                rows = entries[-chunk.logit_rows :]
                result[chunk.request.id] = ChunkResult(
                    [Token(entry % _VOCABULARY) for entry in rows[len(chunk.scored) :]],
                    [Token(*pair) for pair in zip(chunk.scored, rows, strict=False)],
                )
        self._sampled = dict(result)
        return result

    def spoil(self, plan):
        """What a step that fails half way may leave behind."""
        for chunk in plan:
            self._slots.update(dict.fromkeys(self._places(chunk)[chunk.start :], -2))
