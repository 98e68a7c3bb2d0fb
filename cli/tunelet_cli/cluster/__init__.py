"""`tunelet status`, `tunelet logs` and `tunelet list`."""
