"""What the learned explainers share: embeddings, networks, training data and saved files."""
