"""What a process will need, from the model's configuration alone. benchmarks/plan.py holds it against real runs."""
