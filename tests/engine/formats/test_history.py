"""Rewriting a history takes work in proportion to its size."""

from tercet_engine.formats import history, repairs
from tercet_engine.formats.history import HistoryRules


def test_thousands_of_parallel_results_are_not_each_compared_with_every_call():
    comparisons = 0

    class Id(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            nonlocal comparisons
            comparisons += 1
            return str.__eq__(self, other)

    count, function = 2000, {"name": "f", "arguments": {}}
    calls = [{"id": Id(index), "function": function} for index in range(count)]
    results = [{"role": "tool", "tool_call_id": Id(i), "content": str(i)} for i in range(1, count)]
    messages = [{"role": "assistant", "tool_calls": calls}, *results[::-1], {"role": "user"}]
    rules = HistoryRules(one_call_per_turn=True, repairs=(repairs.with_every_call_answered,))
    rewritten = rules.apply(messages)
    assert comparisons < 10 * count
    asked = [message["tool_calls"][0]["id"] for message in rewritten[:-1:2]]
    assert asked == [message["tool_call_id"] for message in rewritten[1::2]]
    assert asked == [*map(str, range(1, count)), "0"]


def test_a_run_of_messages_is_joined_once(monkeypatch):
    joined, join = [], history._with_content
    monkeypatch.setattr(history, "_with_content", lambda *its: joined.append(1) or join(*its))
    messages = [{"role": "assistant", "content": "a"}] * 1000
    [message] = HistoryRules(alternating_roles=True).apply(messages)
    assert (message["content"], len(joined)) == ("\n\n".join("a" * 1000), 1)
