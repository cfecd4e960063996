import asyncio
import inspect
import time


async def until(condition, timeout_s=60):
    """Poll until the condition, plain or async, gives something true, and return that."""
    deadline = time.monotonic() + timeout_s
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)
