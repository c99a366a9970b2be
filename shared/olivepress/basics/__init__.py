"""Errors, devices, files, samples and progress: what every other layer needs."""
