"""Kept as a package because programs import from it by this path."""
