"""The formats that the operator, the pods and the CLI share. Nothing here does I/O."""
