"""One module for each row. Its `run` takes a `Bench`, and returns `Findings`."""
