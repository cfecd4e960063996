"""Puts token ids into a job without making a Python object of each, which protobuf would need."""

import numpy as np

from splitserve.core.block_hash import PackedIds
from splitserve.v1.decode_pb2 import Job

_PACKED_FIELD = 2  # protobuf's wire type for a list of numbers
_TAG = bytes([Job.TOKEN_IDS_FIELD_NUMBER << 3 | _PACKED_FIELD])


def add_token_ids(job: Job, token_ids: PackedIds) -> None:
    """Writes the field as the wire has it: its length and then its ids, each a varint.

    A varint has 7 bits in each byte, and a high bit that says that another byte follows. These all
    take four bytes, which holds any number below 2**28.
    """
    numbers = np.concatenate([[4 * len(token_ids)], token_ids], dtype=np.int32)
    varints = numbers & 0x7F | 0x808080
    for byte in (1, 2, 3):
        varints |= (numbers & 0x7F << 7 * byte) << byte
    job.MergeFromString(_TAG + varints.astype("<i4").tobytes())
