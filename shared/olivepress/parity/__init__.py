"""Which parts of a model must stay in float32 when the rest goes to float16."""
