"""Calibrating, quantizing and proving image classifiers."""
