"""The graphs of Qwen3-ASR."""
