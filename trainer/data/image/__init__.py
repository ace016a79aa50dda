"""Reads folders of images as users have them."""
