"""Fits a step's cost to the steps that workers have logged, by least squares."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.core.costs import StepCost
from splitserve.core.logged_step import LoggedStep
from splitserve.tools.planner.hardware import StepFit

Floats = NDArray[np.float64]
_PROMPT_SHARES = np.linspace(0.4, 1, 13)
_ROUNDS, _STEPS_A_SEGMENT = 4, 24
_PRIOR_WEIGHT = 0.05  # of a made-up step from the workers' own fit, against a real one
_STALL = 4  # a step that took so many times its fit counts as if it had taken just that


class Fit(NamedTuple):
    step: StepFit
    contention: float
    error: float  # the median step's, as a share of its time


def fit_steps(logs: Sequence[Sequence[LoggedStep]], prior: StepCost) -> Fit:
    """One log for each worker. Sizes that no step had follow `prior`."""
    steps = np.array([step for log in logs for step in log])
    knots = _knots(steps[:, 2] + steps[:, 4])
    most = int(knots[-1])
    works = [(int(n), 0, 0, 0) for n in knots] + [(1, 1024, 0, 0), (0, 0, most, 1024 * most)]
    made_up = np.array([(0, prior.predict_ms(*work), *work) for work in works])
    weights = np.concatenate([np.ones(len(steps)), np.full(len(made_up), _PRIOR_WEIGHT)])
    overlap = np.concatenate([*(_overlap(log, logs) for log in logs), np.zeros(len(made_up))])
    rows = np.concatenate([steps, made_up])
    tries = [_fit(rows, weights, overlap, knots, float(share)) for share in _PROMPT_SHARES]
    return min(tries, key=lambda tried: tried[0])[1]


def _knots(sizes: Floats) -> Floats:
    """Powers of two, but with enough steps between any two that the line follows no one stall."""
    knots = [max(int(sizes.max()), 2)]
    for power in range((knots[0] - 1).bit_length() - 1, 0, -1):
        if np.sum((sizes > 2**power) & (sizes <= knots[0])) >= _STEPS_A_SEGMENT:
            knots.insert(0, 2**power)
    return np.array([1, *knots])


def _fit(
    rows: Floats, weights: Floats, overlap: Floats, knots: Floats, prompt_share: float
) -> tuple[float, Fit]:
    """Returns the residual and the fit. Errors are weighed by time, so the total is right."""
    _, took_ms, sampled, attended, prompt, pairs = rows.T
    tokens = np.maximum(sampled + prompt_share * prompt, 1)
    ramps = np.clip((tokens[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
    terms = np.column_stack([np.ones(len(rows)), ramps, attended, pairs])
    contention = 0.0
    fitted_ms = seen_ms = took_ms
    for _ in range(_ROUNDS):
        scale = weights / np.sqrt(fitted_ms)
        prices = _non_negative(
            terms * (scale * (1 + contention * overlap))[:, None], seen_ms * scale
        )
        alone_ms = np.maximum(terms @ prices, 1e-3)
        both = np.column_stack([alone_ms, alone_ms * overlap]) * scale[:, None]
        own, added = _non_negative(both, seen_ms * scale)
        contention = min(added / own, 10) if own else 0
        prices *= own or 1
        fitted_ms = np.maximum(terms @ prices, 1e-3) * (1 + contention * overlap)
        seen_ms = np.minimum(took_ms, _STALL * fitted_ms)
    line_ms = np.maximum(np.cumsum(prices[:-2]), 1e-3)
    step = StepFit(
        ms_by_tokens=dict(zip(knots.tolist(), line_ms.tolist(), strict=True)),
        ms_per_attended_token=float(prices[-2]),
        prompt_share=round(prompt_share, 2),
        ms_per_prompt_pair=float(prices[-1]),
    )
    error = float(np.median(np.abs(fitted_ms / took_ms - 1)))
    return float(np.sum(weights * np.abs(fitted_ms - seen_ms))), Fit(step, float(contention), error)


def _non_negative(terms: Floats, wanted: Floats) -> Floats:
    """The term with the most negative price is dropped, until none is negative."""
    norms = np.linalg.norm(terms, axis=0)
    prices, kept = np.zeros(len(norms)), norms > 0
    while True:
        prices[kept] = np.linalg.lstsq(terms[:, kept] / norms[kept], wanted, rcond=None)[0]
        worst = prices.argmin()
        if prices[worst] >= 0:
            return np.asarray(prices / np.where(kept, norms, 1))
        prices[worst], kept[worst] = 0, False


def _overlap(log: Sequence[LoggedStep], logs: Sequence[Sequence[LoggedStep]]) -> Floats:
    """For each step, the share of the other workers that were in one too, over its time."""
    ends_s, lengths_s = np.array([(s.ended_s, s.took_ms / 1e3) for s in log]).reshape(-1, 2).T
    busy_s = np.zeros(len(log))
    for other in logs:
        if other and other is not log:
            edges_s = [t for s in other for t in (s.ended_s - s.took_ms / 1e3, s.ended_s)]
            worked_s = np.cumsum([t for s in other for t in (0, s.took_ms / 1e3)])
            rising_s = np.maximum.accumulate(edges_s)
            busy_s += np.interp(ends_s, rising_s, worked_s)
            busy_s -= np.interp(ends_s - lengths_s, rising_s, worked_s)
    return np.asarray(np.clip(busy_s / lengths_s / max(len(logs) - 1, 1), 0, 1))
