"""The transformers engine's forward passes, which share KV caches between prompts and record attention.

- A *sequence* is one request's prompt and its reply so far. A prompt is a long *context* and a short *question*.
- A *prefix group* is a set of requests with the same context. A *runner* prefills that context once, and then
  advances the group's sequences on its own KV cache.
- A *slot* is a token's index in a KV cache, and a *position* is its index in its own sequence. They differ where
  several sequences are packed into one cache.
- A *row* is one input token of a pass, and so one row of the attention matrix.
- A *decode batch* is a set of prefix groups that advance in the same forward passes.
"""
