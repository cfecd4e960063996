"""Each role's scheduler profile: its defaults for the device, and what the settings replace."""

from splitserve.config import Config, Role
from splitserve.decode_worker.profile import DECODE_PROFILES
from splitserve.engine.step import SchedulerLimits
from splitserve.prefill_worker.profile import PREFILL_PROFILES

_COLOCATED_PROFILES = {
    "cpu": SchedulerLimits(
        max_num_seqs=64, max_num_batched_tokens=512, max_prefill_beside_decode=256
    ),
    "cuda": SchedulerLimits(
        max_num_seqs=256, max_num_batched_tokens=8192, max_prefill_beside_decode=2048
    ),
}
_PROFILES: dict[Role, dict[str, SchedulerLimits]] = {
    "prefill": PREFILL_PROFILES,
    "decode": DECODE_PROFILES,
    "colocated": _COLOCATED_PROFILES,
}


def role_profiles(config: Config, device: str, threads: int) -> dict[Role, SchedulerLimits]:
    return {role: _profile(config, role, device, threads) for role in _PROFILES}


def _profile(config: Config, role: Role, device: str, threads: int) -> SchedulerLimits:
    default = _PROFILES[role][device]
    tokens = config.max_num_batched_tokens or default.max_num_batched_tokens
    beside_decode = default.max_prefill_beside_decode
    if role != "decode":  # keeping prefill small is the decode role's point
        beside_decode = config.max_num_batched_tokens or beside_decode
    elif device == "cpu":
        beside_decode *= threads
    return SchedulerLimits(
        max_num_seqs=config.max_num_seqs or default.max_num_seqs,
        max_num_batched_tokens=tokens,
        max_prefill_beside_decode=min(beside_decode, tokens),
    )
