"""Builds prompts whose length, and the position of the rule in them, are exact to the token.

A prompt with filler starts as a `PromptSpec`, which gives a `PromptLayout` with gaps for the filler.
`FillerPlacer` fills those gaps and returns the finished `Prompt`. A conversation becomes a `Prompt` through
`ChatPrompter`. Both see the model only through the `Tokenizer` protocol.
"""
