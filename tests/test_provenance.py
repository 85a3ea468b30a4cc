"""Ids follow their entries. The tensors here hold their own ids, so their values are the truth."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from captum_graph._ragged import sort_keys
from captum_graph.masking import EdgeMasks


def loops(values, count):
    return torch.zeros(*values.shape[:-1], count, dtype=torch.long)


MOVES = [
    lambda v: v[0],
    lambda v: v[-1],
    lambda v: v[..., 0],
    lambda v: v[..., 1:],
    lambda v: v[..., ::2],
    lambda v: v[None],
    lambda v: v.unbind()[-1],
    lambda v: v.unbind(-1)[-1],
    lambda v: v.chunk(2, -1)[-1],
    lambda v: v.transpose(0, -1),
    lambda v: v.flip(0),
    lambda v: v.roll(1, -1),
    lambda v: v.flatten(),
    lambda v: v.reshape(-1, 1),
    lambda v: v.reshape(v.shape[::-1]),
    lambda v: v.contiguous().view(-1, v.shape[0]),
    lambda v: v.unsqueeze(-1).expand(*v.shape, v.shape[-1]),
    lambda v: v.expand(v.shape[-1], *v.shape),
    lambda v: v.repeat(2, *[1] * (v.dim() - 1)),
    lambda v: v.clone().int().long(),
    lambda v: v[:, torch.arange(v.shape[1]) % 2 == 0] if v.dim() > 1 else v,
    lambda v: v[:, torch.ones(v.shape[1], dtype=torch.bool)] if v.dim() > 1 else v,
    lambda v: v[:, torch.arange(v.shape[1]).flip(0)] if v.dim() > 1 else v,
    lambda v: v.index_select(-1, torch.arange(v.shape[-1]).flip(0)),
    lambda v: torch.cat([v, loops(v, 2)], dim=-1),
    lambda v: torch.cat([loops(v, 2), v], dim=-1),
    lambda v: torch.cat([v, v.flip(-1)]),
    lambda v: torch.stack([v, v]),
    lambda v: torch.stack([v, v], dim=1),
]


@settings(max_examples=1500)
@given(edges=st.integers(1, 4), moves=st.lists(st.sampled_from(MOVES), max_size=5))
def test_ids_follow_any_chain_of_moves(edges, moves):
    values = torch.arange(1, edges + 1).repeat(2, 1)
    masks = EdgeMasks(torch.ones(edges), None, False)
    masks.follow([values])
    for move in moves:
        with masks:
            values = move(values)
        assert_close(masks.provenance.ids(values), values)
        if values.dim() == 0 or not 0 < values.numel() < 1000:
            return
        for dim in range(values.dim()):
            line, ids = masks.provenance.line(values, dim)
            assert_close(line, values.movedim(dim, -1).flatten()[: len(line)])
            assert_close(ids, line)


@given(count=st.sampled_from([0, 5, 3000]), bound=st.sampled_from([1, 50, 2**51, 2**62]))
def test_keys_sort_as_torch_sorts_them(count, bound):
    keys = torch.randint(bound, (count,))
    for each in (keys, keys.sort().values, keys.repeat(2)[::2]):
        assert_close(sort_keys(each, bound), tuple(each.sort(stable=True)))
