"""The calls into the native libraries: the core (core_native/include/tmsi.h) and the hook.

Importing these modules loads neither a library nor torch. ctypes releases the GIL for each call.
"""
