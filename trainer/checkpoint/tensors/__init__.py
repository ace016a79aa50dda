"""Writes the tensors of a training state to safetensors files, and reads them back."""

__all__: list[str] = []
