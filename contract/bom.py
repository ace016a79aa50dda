"""Tells a file's encoding from its first bytes. PowerShell's `>` writes UTF-16."""

import codecs


def is_wide(content: bytes) -> bool:
    return content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def decode(content: bytes, errors: str = "strict") -> str:
    return content.decode("utf-16" if is_wide(content) else "utf-8-sig", errors)
