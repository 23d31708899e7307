"""GPU memory under a tag that other processes map too.

The owner makes an offer, which is plain data and holds nothing. A process that opens the offer
becomes a holder: it connects to the owner, gets the descriptors of the slabs under the storage, and
maps them. The hold lasts until the holder's storage dies or its connection ends. Meanwhile the
owner keeps the storage alive, and refuses to pause its tag.
"""
