"""What a new method is written against. docs/extending.md shows how."""

from captum_graph._engine.chunk import Chunk
from captum_graph._engine.noise import Noise
from captum_graph._engine.tasks import Goal
from captum_graph.attr._base import GraphAttribution, PlainAttribution

__all__ = ["Chunk", "Goal", "GraphAttribution", "Noise", "PlainAttribution"]
