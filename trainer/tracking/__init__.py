"""Reports a job's metrics, and uploads them to MLflow and TensorBoard."""
