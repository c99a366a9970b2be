"""Running graphs in stock ONNX Runtime, and bundles in stock GenAI."""
