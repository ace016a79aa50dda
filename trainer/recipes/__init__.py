"""The built-in recipes, which `contract.catalog` lists. Private."""
