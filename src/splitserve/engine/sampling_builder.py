"""Flattens what a step's sequences ask of the sampler."""

import logging
from collections.abc import Callable

import numpy as np

from splitserve.engine.batch import Batch, Edits, SamplingBatch
from splitserve.engine.processors import Entries, ProcessorError, Row, StateLostError
from splitserve.engine.sequence import DRAW_FIELDS, Failed, GenerationParams, Sequence, State
from splitserve.engine.step import SchedulerOutput

logger = logging.getLogger(__name__)
_PACKED_PARAMS = np.dtype(list(DRAW_FIELDS.items()))
_GAMMA, _FIRST_FACTOR, _SECOND_FACTOR = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_NO_TOKEN = -1
_SCORING_ONLY = GenerationParams(max_tokens=0)


def build_sampling(
    scheduled: SchedulerOutput, batch: Batch, fail: Callable[[Failed], object], shift: int = 0
) -> SamplingBatch:
    """Call it once every earlier step has been handed to `Scheduler.update`.

    Processors then see every token, while the device is already busy with this step. A draft
    head's draws get the noise of the position `shift` further on, which is the one that it guesses.
    """
    draws: list[bytes] = []
    rows: dict[int, Row] = {}
    scored: list[tuple[int, int, int]] = []
    for sequence, _, end, samples in scheduled.chunks:
        if not samples:
            continue
        params, first = sequence.params or _SCORING_ONLY, len(draws)
        if samples == 1:
            draws.append(params.packed)
        else:
            draws += [params.packed] * samples
        sequence.sample_index = first + samples - 1
        if scoring := sequence.scoring:
            targets = scoring.targets[end - samples : end]
            scored += [
                (first + i, target, scoring.num_top_logprobs) for i, target in enumerate(targets)
            ]
            first += len(targets)
        if params.num_top_logprobs is not None:
            scored += [(sample, -1, params.num_top_logprobs) for sample in range(first, len(draws))]
        if sequence.processors and first < len(draws) and sequence.state is State.RUNNING:
            try:
                rows.update(enumerate(_edited_rows(sequence, scheduled), first))
            except ProcessorError as error:
                fail(Failed(sequence, str(error), may_resume=isinstance(error, StateLostError)))
            except Exception as error:
                logger.exception("a logits processor met an error")
                cause = f"a logits processor met an internal {type(error).__name__}"
                fail(Failed(sequence, cause, is_server_fault=True))

    draw = np.frombuffer(b"".join(draws), _PACKED_PARAMS)
    positions = batch.positions[batch.sample_rows] + (1 + shift)
    sampling = SamplingBatch(
        temperatures=draw["temperature"].copy(),
        top_ks=draw["top_k"].copy(),
        top_ps=draw["top_p"].copy(),
        min_ps=draw["min_p"].copy(),
        noise_keys=_mix(_mix(draw["seed"]) ^ (draw["choice"] << 32 | positions)),
    )
    if scored:
        sampling = sampling._replace(scored=np.array(scored, np.int32))
    return _with_edits(sampling, rows) if rows else sampling


def _edited_rows(sequence: Sequence, scheduled: SchedulerOutput) -> list[Row]:
    drafts = scheduled.drafts.get(sequence, [])
    rows = [Row() for _ in range(1 + len(drafts))]
    for processor in sequence.processors:
        processor.edit(sequence.tokens, drafts, rows)
    for index, row in enumerate(rows[1:]):
        if not row.usable:
            drafts[index] = _NO_TOKEN  # the batch is built, so this only makes the check fail
    return rows


def _with_edits(sampling: SamplingBatch, rows: dict[int, Row]) -> SamplingBatch:
    samples = len(sampling.temperatures)
    sampling = sampling._replace(
        penalties=_edits({sample: row.penalties for sample, row in rows.items()}, samples),
        shifts=_edits({sample: row.shifts for sample, row in rows.items()}, samples),
    )
    if masks := {sample: row.mask for sample, row in rows.items() if row.mask}:
        bits = np.frombuffer(bytearray().join(masks.values()), np.int32).reshape(len(masks), -1)
        sampling = sampling._replace(masked=np.array(list(masks), np.int32), masks=bits)
    return sampling


def _edits(parts: dict[int, list[Entries]], samples: int) -> Edits:
    counts = [0] * (samples + 1)
    every: list[Entries] = []
    for sample, entries in parts.items():
        every += entries
        for entry in entries:
            counts[sample + 1] += len(entry.token_ids)
    if not any(counts):
        return Edits()
    token_ids = bytearray().join([entry.token_ids for entry in every])
    values = bytearray().join([entry.values for entry in every])
    starts = np.cumsum(counts, dtype=np.int32)
    return Edits(starts, np.frombuffer(token_ids, np.int32), np.frombuffer(values, np.float32))


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on int64."""
    bits = values.view(np.uint64) + _GAMMA
    bits = (bits ^ bits >> 30) * _FIRST_FACTOR
    bits = (bits ^ bits >> 27) * _SECOND_FACTOR
    return (bits ^ bits >> 31).view(np.int64)
