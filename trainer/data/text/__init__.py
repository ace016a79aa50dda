"""Reads tables of texts and chats as users have them."""
