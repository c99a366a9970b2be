"""Weight quantization. `pipeline.py` is the calibrated one, and `survey.py` starts that of any graph."""
