"""Scores for more graphs than one process can handle. Needs the ``ray`` extra."""

from captum_graph.bulk._run import Summary, attribute_to_parquet
from captum_graph.bulk._table import read_scores

__all__ = ["Summary", "attribute_to_parquet", "read_scores"]
