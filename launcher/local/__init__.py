"""The local backend, in which a job's pods are processes on this computer."""
