"""Starts a job once, follows it, explains it and stops it. Private."""
