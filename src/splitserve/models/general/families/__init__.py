"""Modules of our own, for the layers that transformers' attention function does not cover."""

from splitserve.models.general.families import (
    compressed_attention,
    gated_delta,
    latent_attention,
    llama4,
    mamba,
    short_convolution,
)
from splitserve.models.general.mixer import Mixer

# By the name of the transformers class that each takes over from.
MIXERS: dict[str, type[Mixer]] = {
    "DeepseekV2Attention": latent_attention.LatentAttention,
    "KimiLinearAttention": latent_attention.LatentAttention,
    "DeepseekV3Attention": latent_attention.DeepseekV3Attention,
    "Glm4MoeLiteAttention": latent_attention.DeepseekV3Attention,
    "YoutuAttention": latent_attention.DeepseekV3Attention,
    "Mistral4Attention": latent_attention.Mistral4Attention,
    "DeepseekV32Attention": latent_attention.SparseAttention,
    "GlmMoeDsaAttention": latent_attention.SharedSparseAttention,
    "DeepseekV4Attention": compressed_attention.CompressedAttention,
    "Qwen3_5GatedDeltaNet": gated_delta.QwenDelta,
    "Qwen3_5MoeGatedDeltaNet": gated_delta.QwenDelta,
    "Qwen3NextGatedDeltaNet": gated_delta.QwenNextDelta,
    "KimiLinearDeltaAttention": gated_delta.KimiDelta,
    "NemotronHMamba2Mixer": mamba.Mamba2,
    "GraniteMoeHybridMambaLayer": mamba.Mamba2,
    "BambaMixer": mamba.Mamba2,
    "Lfm2ShortConv": short_convolution.ShortConvolution,
    "Lfm2MoeShortConv": short_convolution.ShortConvolution,
    "Llama4TextAttention": llama4.Llama4Attention,
    "Llama4TextMoe": llama4.Llama4Moe,
}
