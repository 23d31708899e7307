"""Every use of torch's private interface. Each module names the versions it was checked on.

When a new torch is released, these are the files to check against it.
"""
