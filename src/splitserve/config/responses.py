"""The settings of the responses that the Responses API stores."""

from typing import Annotated

from pydantic import Field

from splitserve.config.fields import Settings

_MiB = Annotated[float, Field(gt=0, le=2**20)]


class ResponseSettings(Settings):
    """Stored responses"""

    response_ttl_s: Annotated[float, Field(ge=1, le=365 * 86_400)] = 86_400.0
    """How long a response is stored, after it or the last turn that continues it was made."""

    response_max_mib: _MiB = 8.0
    """The most that one stored response may take, with its own input. A larger one is answered
    but not stored. The events of a streamed background response may take as much again."""

    response_tenant_mib: _MiB = 128.0
    """The most that one tenant's stored responses may take. Beyond it, its oldest are dropped."""

    response_store_mib: _MiB = 256.0
    """The most that all stored responses may take, and never over half of Redis's `maxmemory`.
    Beyond it, the tenant that holds most loses its oldest."""

    response_silence_s: Annotated[float, Field(ge=1, le=600)] = 5.0
    """How long the router of a background response may be silent before another adopts it."""
