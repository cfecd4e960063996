"""A router's lease on part of a count that all routers share, such as a tenant's open requests.

Far from the limit a lease has room to spare, and requests need not wait for Redis. Near the limit,
or if the limit is too small to divide, a router asks for each. Leases never total more than 110%.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

FRESH_S = 1.0  # for which what Redis has said may be acted on
_TOLERANCE = 0.05  # of the limit: once for ends that are not yet reported, and once for spare room
_SPARE_BELOW = 0.5  # of the limit. What is unused below that is leased out in advance.
# A request may overtake the news that its client's last one has ended, so a shortage must last.
_RETRY_S, _CONFIRM_S = 0.025, 0.045
_FULL_S = 0.1  # for which a confirmed shortage refuses requests without asking


class Ask(NamedTuple):
    used: int = 0
    wanted: int = 0  # by requests that wait
    spare: int = 0
    most_used: int = 0  # by all routers together, as is the next
    most_held: int = 0


class Grant(NamedTuple):
    counted: int  # what was used, and as much of what was wanted as there is room for
    held: int
    elsewhere: int  # counted at other routers


@dataclass(slots=True)
class Lease:
    counted: int = 0
    _wanted: int = 0
    _passing: int = (
        0  # wanted by requests that may pass the limit, and so counted whatever the room
    )
    _held: int = 0
    _elsewhere: int = 0
    _room: int = 0  # the most that may be used here, whatever the others hold in advance
    _slack: int = 0  # by which `counted` may be out of date
    _heard_s: float = -math.inf
    _short_since_s: float = -math.inf
    _short_s: float = -math.inf

    def want(self, amount: int, passing: int) -> None:
        self._wanted += amount - passing
        self._passing += passing

    def ask(self, used: int, limit: int, routers: int, tenants: int = 1) -> Ask:
        """So many `tenants` may each be given the same room."""
        used += self._passing
        slack = int(_TOLERANCE * limit / routers)
        unused = _SPARE_BELOW * limit - self._elsewhere - used - self._wanted
        spare = max(int(unused / routers / tenants), slack)
        # What it gives back may be leased to another router before the answer is here.
        self._held = min(self._held, used + self._wanted + spare)
        self._slack = spare
        most_held = int((1 + 2 * _TOLERANCE) * limit)
        return Ask(used, self._wanted, spare, limit + slack * (routers - 1), most_held)

    def hear(self, ask: Ask, grant: Grant, now_s: float) -> None:
        self.counted, self._held, self._elsewhere = grant
        self._room, self._heard_s = ask.most_used - grant.elsewhere, now_s
        if ask.wanted and grant.counted < ask.used + ask.wanted:
            if now_s - self._short_s > 3 * _FULL_S:
                self._short_since_s = now_s
            self._short_s = now_s
        elif ask.wanted or self._room > ask.used:
            self._short_s = -math.inf

    def covers(self, least: int, most: int, now_s: float) -> bool:
        """For a request that takes the count here to `most`, and is let in if `least` fits."""
        is_fresh = now_s - self._heard_s < FRESH_S
        return is_fresh and self.has_room(least) and min(most, self._room) <= self._held

    def has_room(self, least: int) -> bool:
        return least <= self._room

    def is_full(self, least: int, now_s: float) -> bool:
        is_confirmed = self._short_s - self._short_since_s >= _CONFIRM_S
        return is_confirmed and now_s - self._short_s < _FULL_S and not self.has_room(least)

    def pause_s(self, now_s: float) -> float:
        """Until it is worth asking again. All that wait then ask together."""
        return max(self._short_s + _RETRY_S - now_s, 0)

    def has_news(self, used: int) -> bool:
        """Whether to report before it is time: to give room back, or to get more ahead of need."""
        return self.counted - used > self._slack or used - self.counted > self._slack / 2
