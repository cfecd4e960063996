"""A thinking block's signature, which clients send back unread. It proves nothing.

It carries a thought that the client asked not to be shown, so that the next prompt can have it.
"""

import base64

_PREFIX = "splitserve:"


def signature_of(hidden_thought: str) -> str:
    """Never empty, since some clients drop a block that has no signature."""
    return _PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def thought_in(signature: str) -> str:
    """Another server's signature holds nothing that this one can read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
