"""Progress, the save on SIGTERM and resume, for other libraries' training loops."""
