"""What the engines share outside their worker processes. Nothing here imports torch."""
