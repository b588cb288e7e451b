"""The error for a model that cannot be measured. It is apart so that the CLI can catch it without torch."""


class UnsupportedModelError(ValueError):
    """The model's attention cannot be measured or steered.

    The message names the model and the cause, such as attention that bypasses transformers'
    `AttentionInterface`, an encoder-decoder architecture, or a hand-made 4D mask.

    Example:
        >>> try:
        ...     with AttentionProbe(model, {"rule": (0, 4)}):
        ...         model(input_ids)
        ... except UnsupportedModelError as error:
        ...     print(error)
    """


def cannot_measure(model_name: str, cause: str) -> UnsupportedModelError:
    """Return the error that says why the named model cannot be measured."""
    return UnsupportedModelError(f"{model_name} cannot be measured: {cause}.")
