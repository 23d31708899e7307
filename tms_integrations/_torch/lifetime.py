"""For objects whose destructors would crash torch or Python. Checked on torch 2.11 and 2.14."""

import ctypes


def immortalize(thing: object) -> None:
    """Keep an object from ever being destroyed, even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
