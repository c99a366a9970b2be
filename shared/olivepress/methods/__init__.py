"""Quantization and verification. Nothing here knows about Olive."""
