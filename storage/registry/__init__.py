"""Aliases with their history, and the pruning of what no alias or job needs."""
