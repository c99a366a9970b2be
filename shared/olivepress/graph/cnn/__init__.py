"""Edits for convolutional networks."""
