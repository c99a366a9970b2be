"""Proving text-to-text models."""
