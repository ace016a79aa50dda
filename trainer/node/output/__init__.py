"""Turns the files that a job's nodes wrote into a checkpoint."""
