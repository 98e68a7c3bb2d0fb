"""Training speed: beside TRL, with checkpoints, and on two processes."""
