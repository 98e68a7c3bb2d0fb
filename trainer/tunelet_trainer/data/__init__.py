"""From files to batches: rows, conversations, tokens, examples on disk, steps. Nothing here needs torch."""
