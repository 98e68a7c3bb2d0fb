"""`tunelet serve`: an OpenAI-compatible endpoint on localhost, for trying a result."""
