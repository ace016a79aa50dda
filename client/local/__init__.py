"""Runs a compiled pipeline on this computer."""
