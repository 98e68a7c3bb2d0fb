"""The `tunelet` command."""
