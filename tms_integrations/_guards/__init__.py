"""Checks that turn a use of paused or freed memory into a Python error."""
