"""The calibrated, mixed-precision weight quantizer. `pipeline.py` is the place to start reading."""
