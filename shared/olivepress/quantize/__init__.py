"""Weight quantization. `pipeline.py` is the calibrated one, and `any_graph.py` the plain one for any graph."""
