class UnsupportedModelError(ValueError):
    """The model's attention cannot be measured. The message names the model and the cause."""
