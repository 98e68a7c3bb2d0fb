"""Writes a model as GGUF, the file format of llama.cpp and Ollama.

llama.cpp has code of its own for each architecture and tokenizer, and a GGUF file only selects among it. So whatever
that code would compute differently from transformers is refused, rather than converted to a model that answers worse.
"""

from tunelet_api.reasons import JobError, Reason


def unsupported(cause: str) -> JobError:
    """Returns the error for a model that cannot be written as GGUF."""
    return JobError(Reason.INVALID_SPEC, f"GGUF cannot be written for this model: {cause}")
