# The models that `attnprobe run -m NAME` knows. docs/models.md lists every key.
models:
  # Small enough for a laptop's CPU. 8,192-token windows.
  smol-135m:
    backend: transformers
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  smol-360m:
    backend: transformers
    model: HuggingFaceTB/SmolLM2-360M-Instruct

  # Long-context open-weights models, for a GPU. `attnprobe plan` estimates the memory.
  qwen3-4b:
    backend: transformers
    model: Qwen/Qwen3-4B-Instruct-2507
  qwen3-8b:
    backend: transformers
    model: Qwen/Qwen3-8B
    chat_template_kwargs: {enable_thinking: false}
  qwen3-8b-128k:                # YaRN changes short prompts too, so it has an entry of its own
    backend: transformers
    model: Qwen/Qwen3-8B
    chat_template_kwargs: {enable_thinking: false}
    rope: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}

  # These are gated: accept the licence on the model's page, and set HF_TOKEN.
  llama-3.1-8b:
    backend: transformers
    model: meta-llama/Llama-3.1-8B-Instruct
  llama-3.3-70b:
    backend: transformers
    model: meta-llama/Llama-3.3-70B-Instruct
  gemma-3-4b:
    backend: transformers
    model: google/gemma-3-4b-it
  gemma-3-27b:
    backend: transformers
    model: google/gemma-3-27b-it
