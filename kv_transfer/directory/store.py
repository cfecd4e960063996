"""How the directory lies in Redis: one expiring hash, block to tier, for each boot of a worker.

A dead worker's entries go with one key, and no hash outgrows its worker's caches.
"""

TTL_S = 15
MEMBER_BYTES = 12  # a collision only misplaces a request: workers compare whole hashes


def key_of(boot_id: str) -> str:
    return f"splitserve:v2:{{blocks}}:{boot_id}"
