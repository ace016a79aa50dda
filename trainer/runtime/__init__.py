"""What any process of a job may use. It needs only the standard library."""
