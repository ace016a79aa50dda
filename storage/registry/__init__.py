"""Aliases with their history, and the pruning of what no alias or job needs."""

__all__: list[str] = []
