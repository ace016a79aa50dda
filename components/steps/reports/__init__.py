"""The HTML reports of the steps."""
