"""The jobs of Training Operator v1 and the MPI Operator."""
