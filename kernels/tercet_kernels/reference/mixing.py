"""The operations that mix tokens, in plain PyTorch: attention, convolution and the delta rule."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tercet_kernels.caches import BLOCK_SIZE, LatentSpec
from tercet_kernels.interface import Batch, Span
from tercet_kernels.reference.caches import PagedCache, StateCache


class TokenMixing:
    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._batch = batch
        self._device = device
        self.row_positions = torch.cat(
            [self._range(span.start, span.start + span.length) for span in batch.spans]
        )

    def store(self, keys: Tensor, cache: PagedCache) -> None:
        """For a cache of keys and values, a row has the keys and then the values."""
        for span, rows, positions in self._by_span(keys, self.row_positions):
            stored = (positions + 1) % cache.tokens_per_entry == 0
            entries = rows[stored].unflatten(1, cache.data.shape[2:])
            cache.data[_slots(cache, span, positions[stored])] = entries

    def top_groups(self, queries: Tensor, cache: PagedCache, count: int) -> Tensor:
        size, chosen = cache.tokens_per_entry, []
        for span, rows, positions in self._by_span(queries, self.row_positions):
            last_tokens = self._range(0, span.start + span.length)[size - 1 :: size]
            keys = cache.data[_slots(cache, span, last_tokens)].float()  # [groups, head_dim]
            heads = rows.float().unflatten(-1, (-1, keys.shape[1]))
            scores = (heads @ keys.T).relu().sum(1)  # [rows, groups]
            scores = scores.masked_fill(last_tokens > positions[:, None], -1)
            best = scores.sort(descending=True, stable=True).indices[:, :count]
            chosen.append(functional.pad(best, (0, count - best.shape[1])))
        return torch.cat(chosen)

    def attention(
        self,
        queries: Tensor,
        cache: PagedCache,
        scale: float,
        window: int | None = None,
        *,
        sinks: Tensor | None = None,
        bidirectional: bool = False,
        groups: tuple[Tensor, int] | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Only this backend takes `softcap`, for the models that run on transformers' modules."""
        attend: Callable[..., Tensor] = partial(_attend, sinks, softcap)
        if sinks is None and softcap is None:
            attend = partial(functional.scaled_dot_product_attention, enable_gqa=True)
        ends = self.row_positions + 1
        if bidirectional and self._batch.visible_ends:
            ends = ends.new_tensor(self._batch.visible_ends)
        chosen, size = groups or (ends, 1)
        outputs = []
        for span, rows, positions, its_ends, its_groups in self._by_span(
            queries, self.row_positions, ends, chosen
        ):
            first = 0 if window is None else max(0, span.start + 1 - window)
            last_end = int(its_ends.max()) if bidirectional else 0
            key_positions = self._range(first, max(span.start + span.length, last_end))
            keys, values = _keys_and_values(cache, span, key_positions)
            visible = key_positions < its_ends[:, None]  # [rows, tokens]
            if window is not None:
                visible &= key_positions > positions[:, None] - window
            if groups:
                group_of = key_positions // size
                selected = visible.new_zeros(len(rows), int(group_of[-1]) + 1)
                selected = selected.scatter(1, its_groups, True)[:, group_of]
                visible &= selected | (group_of == (positions[:, None] + 1) // size)
            heads = rows.unflatten(-1, (-1, keys.shape[-1])).transpose(0, 1)
            output = attend(heads[None], keys[None], values[None], visible, scale=scale)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def span_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        head_dim: int,
        scale: float,
        *,
        causal: bool = False,
        window: int | None = None,
    ) -> Tensor:
        outputs = []
        for span, *parts in self._by_span(queries, keys, values):
            behind = self._range(0, span.length)[:, None] - self._range(0, span.length)
            visible = (behind.abs() < (window or span.length)) & ((behind >= 0) | (not causal))
            q, k, v = (part.unflatten(-1, (-1, head_dim)).transpose(0, 1) for part in parts)
            mixed = functional.scaled_dot_product_attention(
                q, k, v, visible, scale=scale, enable_gqa=True
            )
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def causal_conv(
        self,
        x: Tensor,
        weights: Tensor,
        state: StateCache,
        bias: Tensor | None = None,
        dilation: int = 1,
    ) -> Tensor:
        history, outputs = (len(weights) - 1) * dilation, []
        for span, rows in self._by_span(x):
            inputs = torch.cat([state.read(span.state).view(history, x.shape[1]), rows.float()])
            taps = [inputs[tap * dilation :][: span.length] for tap in range(len(weights))]
            outputs.append((torch.stack(taps, dim=1) * weights).sum(1))
            for done, blocks in span.saves:
                state.write(blocks, inputs[done : done + history])
        return (torch.cat(outputs) + (0 if bias is None else bias)).to(x.dtype)

    def gated_delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        ba: Tensor,
        decay: Tensor,
        state: StateCache,
        key_heads: int,
    ) -> Tensor:
        (rates, dt_bias), (b, a) = decay, ba.float().chunk(2, dim=-1)
        heads, key_dim = len(rates), keys.shape[1] // key_heads

        def unit_heads(x: Tensor) -> Tensor:  # [rows, heads, 1, key_dim]
            x = x.float().unflatten(-1, (key_heads, 1, key_dim))
            x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
            return x.repeat_interleave(heads // key_heads, dim=1)

        outputs = []
        for span, *columns in self._by_span(
            unit_heads(queries) * key_dim**-0.5,
            unit_heads(keys),
            values.float().unflatten(-1, (heads, 1, -1)),
            b.sigmoid()[..., None, None],
            (-rates * functional.softplus(a + dt_bias)).exp()[..., None, None],
        ):
            matrix, saves = state.read(span.state).view(heads, key_dim, -1), dict(span.saves)
            for done, (q, k, v, beta, gate) in enumerate(zip(*columns, strict=True), start=1):
                matrix = matrix * gate
                matrix = matrix + k.mT * (beta * (v - k @ matrix))
                outputs.append((q @ matrix).flatten())
                if done in saves:
                    state.write(saves[done], matrix)
        return torch.stack(outputs).to(values.dtype)

    def selective_scan(
        self,
        c: Tensor,
        b: Tensor,
        x: Tensor,
        dt: Tensor,
        constants: Tensor,
        state: StateCache,
        groups: int,
    ) -> Tensor:
        (rates, dt_bias, skips), heads, outputs = constants, dt.shape[1], []
        c, b = (
            each.float().unflatten(-1, (groups, 1, -1)).repeat_interleave(heads // groups, dim=1)
            for each in (c, b)
        )  # [rows, heads, 1, state size]
        values = x.float().unflatten(-1, (heads, 1, -1))
        steps = functional.softplus(dt.float() + dt_bias)[..., None, None]
        for span, *columns in self._by_span(c, b, values, steps):
            matrix, saves = state.read(span.state).view(heads, b.shape[-1], -1), dict(span.saves)
            for done, (its_c, its_b, v, step) in enumerate(zip(*columns, strict=True), start=1):
                matrix = matrix * (-rates[:, None, None] * step).exp() + its_b.mT * (step * v)
                outputs.append((its_c @ matrix + skips[:, None, None] * v).flatten())
                if done in saves:
                    state.write(saves[done], matrix)
        return torch.stack(outputs).to(x.dtype)

    def _by_span(self, x: Tensor, *others: Tensor) -> Iterator[tuple[Any, ...]]:
        """Each span with its rows of these tensors. If `x` has only the sampled rows, so do all."""
        spans = self._batch.spans
        if len(x) == len(self.row_positions):
            counts = [span.length for span in spans]
        else:
            counts = [span.samples for span in spans]
            sampled = self._batch.sampled_rows()
            others = tuple(each if len(each) == len(x) else each[sampled] for each in others)
        return zip(spans, *(torch.split(each, counts) for each in (x, *others)), strict=True)

    def _range(self, start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=self._device)


def _slots(cache: PagedCache, span: Span, positions: Tensor) -> tuple[Tensor, Tensor]:
    blocks = positions.new_tensor(span.tables[cache.group])[positions // BLOCK_SIZE]
    return blocks, positions % BLOCK_SIZE // cache.tokens_per_entry


def _keys_and_values(cache: PagedCache, span: Span, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each is `[kv_heads, tokens, width]`."""
    entries = cache.data[_slots(cache, span, positions)]
    if isinstance(cache.spec, LatentSpec):
        return entries[None], entries[None, :, : cache.spec.value_dim]
    keys, values = entries.permute(1, 2, 0, 3)
    return keys, values


def _attend(
    sinks: Tensor | None,
    softcap: float | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
) -> Tensor:
    """What PyTorch's SDPA lacks. The tensors are `[1, heads, rows or tokens, width]`."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (x.repeat_interleave(group, dim=1).float() for x in (keys, values))
    scores = queries.float() @ keys.mT * scale  # [1, heads, rows, tokens]
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return ((scores - total).exp() @ values).to(queries.dtype)
