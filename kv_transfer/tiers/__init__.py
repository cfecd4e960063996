"""The cache tiers below the device.

To add one, write a `Store` in NAME_store.py with a function `open_store`, as host_store.py does,
and put NAME in `splitserve.core.holding.TIERS`.
"""
