"""What the commands `checkpoints` and `reproduce` do with stored results."""
