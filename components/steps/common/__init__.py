"""What several steps share when they run."""
