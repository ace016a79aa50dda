"""What a step sends to the worker process that loads a model, and what it gets back."""
