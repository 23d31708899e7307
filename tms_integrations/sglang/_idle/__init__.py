"""TMS_IDLE_SLEEP in SGLang.

The first rank of a replica has the `Idler`. Its `gate` stands where requests enter the scheduler,
before the other ranks see them. To release or wake, it puts a request of its own in their place,
which all `ranks` then carry out together.
"""
