"""Writes golden samples for scripts/write_golden.py. The tests share its module `outputs`."""
