"""What the checks of every task share: the source in PyTorch, distances, and the course of a proof."""
