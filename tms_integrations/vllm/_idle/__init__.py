"""Lets vLLM sleep when it is idle. Nothing here is patched in unless TMS_IDLE_SLEEP is set.

The engine core's process holds the `Idler`, and has its workers carry out each step. vLLM's
scheduler is never paused for that, so a pause always means that someone has asked for one.
"""
