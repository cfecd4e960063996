"""The first answer that `up --sample` streams: its prompt is long enough to be handed off."""

from splitserve.cli.asking import stream_answer
from splitserve.client import Client
from splitserve.config import Config
from splitserve.errors import SplitserveError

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
    try:
        with Client(address, api_key=key, tls=config.ssl_certfile or False) as client:
            stream_answer(client, messages, {"max_tokens": 96, "temperature": 0})
    except SplitserveError as error:
        print(f"The sample was refused: {error}")
    print("\nStill serving: try `splitserve chat` in another terminal. Ctrl-C stops.", flush=True)
