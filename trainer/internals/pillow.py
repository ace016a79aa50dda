"""The private API of Pillow that we use, which it has had since 4.3."""

from PIL import Image


def set_block_size(size: int) -> None:
    """Set the size of the allocator's blocks. The public variable is read only at import."""
    Image.core.set_block_size(size)  # type: ignore[attr-defined]
