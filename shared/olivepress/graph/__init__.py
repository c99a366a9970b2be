"""Edits on ONNX graphs, one per file."""
