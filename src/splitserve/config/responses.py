"""The settings of the responses that the Responses API stores."""

from splitserve.config.fields import Settings, Timeout


class ResponseSettings(Settings):
    """Stored responses"""

    response_ttl_s: Timeout = 3600.0
    """How long a response is stored."""
