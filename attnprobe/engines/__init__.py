"""The backends that hold a model's weights in this process: transformers and vLLM."""
