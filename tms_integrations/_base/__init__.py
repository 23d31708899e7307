"""Helpers that need no torch, such as units, arguments, logging and the set-up rules."""
