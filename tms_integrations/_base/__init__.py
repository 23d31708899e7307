"""Helpers that need no torch: units, arguments, logging, call sites and set-up rules."""
