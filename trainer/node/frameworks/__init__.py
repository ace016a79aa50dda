"""What is particular to a framework on a node, in one adapter each."""
