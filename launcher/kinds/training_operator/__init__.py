"""The jobs of Training Operator v1 and the MPI Operator."""

__all__: list[str] = []
