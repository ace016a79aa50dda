"""The built-in recipes, which `contract.catalog` lists. Private."""

__all__: list[str] = []
