import random
from array import array

import pytest

from splitserve.core.block_hash import extend_hashes
from splitserve.router.routing.hashes import hash_prompt


@pytest.mark.parametrize("block_size", [1, 16, 256])
def test_remembered_hashes_are_those_that_a_worker_computes(block_size):
    tokens = random.Random(0).choices(range(50_000), k=3100)
    edited = [*tokens[:1500], 7, *tokens[1501:]]
    for root in (b"one tenant", b"another"):
        for prompt in (tokens[:5], tokens[:1024], tokens[:2049], tokens, edited, tokens[1:]):
            blocks = (len(prompt) - 1) // block_size
            chain = hash_prompt(root, array("i", prompt), blocks, block_size)
            assert chain == extend_hashes([], root, prompt, block_size)[:blocks]
            chain.append(b"an answer's block")  # which must not reach the next prompt
