"""Graphs and assertions that need neither backend."""

import torch
from torch.testing import assert_close

from captum_graph import MaskedModel

FEATURES = 4


def random_edges(nodes, edges, seed=0, kind="directed"):
    """``kind``: directed, undirected, or messy (with loops and parallel edges)."""
    generator = torch.Generator().manual_seed(seed)
    if kind == "messy":
        index = torch.randint(nodes, (2, edges), generator=generator)
        return torch.cat([index, index[:, :3], index[:1, :3].repeat(2, 1)], dim=1)
    pairs = torch.triu_indices(nodes, nodes, 1)
    pairs = pairs[:, torch.randperm(pairs.shape[1], generator=generator)[:edges]]
    if kind == "undirected":
        both = torch.cat([pairs, pairs.flip(0)], dim=1)
        return both[:, torch.randperm(both.shape[1], generator=generator)]
    return torch.where(torch.rand(pairs.shape[1], generator=generator) < 0.5, pairs, pairs.flip(0))


def random_masks(edges, seed=0):
    """0/1 masks that keep most, half and few of the edges."""
    draws = torch.rand(3, edges, generator=torch.Generator().manual_seed(seed))
    return draws < torch.tensor([[0.8], [0.5], [0.2]])


def assert_masks_delete(model, graph, without, edges, **where):
    """``without(kept)`` runs the model on the graph with only those edges."""
    masks = random_masks(edges)
    masked = MaskedModel(model, graph, **where)
    expected = torch.stack([without(kept).flatten() for kept in masks])
    assert_close(masked(masks.double()), expected, atol=1e-8, rtol=0)
    return masked


def assert_gradients_match_differences(masked, seed=0):
    generator = torch.Generator().manual_seed(seed)
    point = 0.1 + 0.8 * torch.rand(1, masked.num_edges, generator=generator)
    direction = torch.randn(point.shape, generator=generator)
    (gradient,) = torch.autograd.grad(masked(point.requires_grad_()).sum(), point)
    with torch.no_grad():
        difference = masked(point + 1e-6 * direction) - masked(point - 1e-6 * direction)
    assert_close((gradient * direction).sum(), difference.sum() / 2e-6, atol=1e-5, rtol=1e-4)


def dense(scores):
    if isinstance(scores, dict):
        return {key: dense(value) for key, value in scores.items()}
    return scores.to_dense() if scores.is_sparse else scores
