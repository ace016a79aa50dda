"""The formats that cross a process boundary, on the standard library alone. It is private."""
