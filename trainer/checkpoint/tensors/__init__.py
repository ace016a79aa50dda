"""Writes the tensors of a training state to safetensors files, and reads them back."""
