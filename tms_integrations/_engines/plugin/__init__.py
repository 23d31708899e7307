"""What the engines share inside their worker processes."""
