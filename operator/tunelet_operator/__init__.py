"""The operator. It reads a job and its children, decides with pure functions, and applies the result."""
