"""Real servers for the tests, and stand-ins for the parts that ship only as container images."""
