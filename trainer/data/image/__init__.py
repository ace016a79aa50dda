"""Reads folders of images as users have them."""

__all__: list[str] = []
