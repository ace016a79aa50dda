"""Datasets: how they are fetched, split, cached and loaded."""
