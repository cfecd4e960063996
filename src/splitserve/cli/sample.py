"""The first answer that `up --sample` streams: it asks for a hand-off, to show one."""

import secrets

from splitserve.cli.asking import stream_answer
from splitserve.client import Client, Route, Sampling
from splitserve.config import Config
from splitserve.core.errors import SplitserveError

_QUESTION = "Why does the bakery keep mixing and serving in separate rooms?"
_STORY = """\
A bakery in a harbour town used to do everything in one room. The same two people mixed the dough,
watched the oven and served the customers. Mixing is heavy work that cannot be put down halfway,
so whenever a large order came in, the queue at the counter stood still. People who wanted a single
roll waited twenty minutes behind a hotel's order for three hundred, and many of them walked away.

The owner then rented the room next door and divided the work. In the back room, one baker does
nothing but mix, in the largest batches that the machine will take. In the front room, the other
serves many customers at once, a little for each, and never stops for long. A hatch joins the two
rooms. As soon as one tray of a large order is ready it goes through the hatch, while the next tray
is still being mixed, so hardly any time is lost in carrying.

Small orders do not go to the back room at all, because the walk would take longer than the work.
A slate by the door lists the doughs that are already made and the shelf on which each one rests,
so that nobody mixes the same dough twice. If the slate is wiped, the bakery carries on, only more
slowly. Since the change, large orders take as long as before, but they no longer hold up anybody
else, and the queue at the counter moves at a steady pace all morning."""


def show_sample(config: Config, address: str) -> None:
    print(f"\nA sample request, after a story about a bakery: {_QUESTION}\n", flush=True)
    messages = [{"role": "user", "content": f"{_STORY}\n\n{_QUESTION} Answer in two sentences."}]
    key = next((tenant.api_keys[0] for tenant in config.keyed_tenants.values()), None)
    sampling: Sampling = {"max_tokens": 96, "temperature": 0, "prefer_handoff": True}
    sampling["cache_salt"] = secrets.token_hex(16)  # or a disk tier may hold an earlier run's KV
    try:
        tls = config.ssl_certfile or False
        # A cluster that is being stopped would wait for this thread to give up.
        with Client(address, api_key=key, tls=tls, resume_timeout_s=0) as client:
            route = stream_answer(client, messages, sampling).route
    except SplitserveError as error:
        print(f"The sample was refused: {error}")
    else:
        print(_why(route, config))
    print("\nStill serving: try `splitserve chat` in another terminal. Ctrl-C stops.", flush=True)


def _why(route: Route, config: Config) -> str:
    if not route.transferred_tokens:
        return f"The sample was not handed off: {route.reason}."
    if config.handoff == "always":
        return "Every request is handed off, because handoff is always."
    return (
        "The sample asked for its hand-off, to show you one. For other requests the router "
        "decides,\nand an idle cluster often does better without."
    )
