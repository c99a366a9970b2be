"""Running a bundle through stock ONNX Runtime GenAI."""
