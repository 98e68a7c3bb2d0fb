"""Short cuts, one in each file. None changes what is learned. `choice.py` takes those that fit the model."""
