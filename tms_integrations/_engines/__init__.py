"""What the plugins and clients of both engines share. Nothing here imports an engine."""
