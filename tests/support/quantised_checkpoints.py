"""Tiny quantised checkpoints, each with a plain twin that holds its dequantised weights.

compressed-tensors and transformers lay out and dequantise their own formats. AutoAWQ and AutoGPTQ
are no longer kept up, so their layouts are written out here, with nothing of the product's.
ModelOpt and DeepSeek pack FP4 as compressed-tensors does, so its tensors are given their names.
"""

import json
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from splitserve.models.quantisation_config import read_quantisation
from splitserve.models.weights import SafetensorsWeights
from support.checkpoints import write_checkpoint
from support.families import write_family

# Whole blocks of 128, which 2 and 4 ranks cut through.
SHAPE = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 384, "initializer_range": 0.08}


def write_quantised(folder, form, variant="llama", plain=("lm_head",), **overrides):
    """The checkpoint's folder and its twin's. Modules whose names end in `plain` stay so."""
    twin = write_checkpoint(folder / "dequantised", variant, **(SHAPE | overrides))
    return quantise(twin, form, plain)


def write_quantised_family(folder, form, family, plain=("lm_head",), **overrides):
    """As `write_quantised`, of a family on the general path."""
    return quantise(write_family(folder / "dequantised", family, **overrides), form, plain)


def quantise(twin, form, plain):
    tensors = {}
    for file in twin.glob("model*.safetensors*"):
        if file.suffix == ".safetensors":
            tensors |= {name: tensor.clone() for name, tensor in load_file(file).items()}
        file.unlink()
    stored = shutil.copytree(twin, twin.with_name("quantised"))
    modules = [n.removesuffix(".weight") for n, w in tensors.items() if is_matrix(n, w)]
    matrices = {
        module: tensors.pop(f"{module}.weight")
        for module in modules
        if not module.endswith((*plain, "embed_tokens", ".gate", ".router"))
    }
    quantised, dequantised = (FORMATS | FP4_FORMATS).get(form, form)(matrices, stored)
    widened = {f"{module}.weight": weight for module, weight in dequantised.items()}
    for target, content in ((stored, quantised), (twin, widened)):
        content = {name: tensor.contiguous() for name, tensor in (content | tensors).items()}
        save_file(content, target / "model.safetensors")
    return stored, twin


def is_matrix(name, tensor):
    return tensor.dim() == 2 and name.endswith(".weight")


def write_mxfp4_gpt_oss(folder, **overrides):
    return quantise_gpt_oss(write_family(folder / "dequantised", "gpt_oss", **overrides))


def quantise_gpt_oss(twin):
    """Only the experts are quantised, and transformers dequantises them for the twin."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored = shutil.copytree(twin, twin.with_name("quantised"))
    plain, packed = load_file(twin / "model.safetensors"), {}
    fused = [name for name in plain if name.endswith("_proj")]  # [experts, inputs, outputs]
    rows = {name: plain[name].mT.flatten(0, 1) for name in fused}
    tensors, _ = FP4_FORMATS["ct-mxfp4"](rows, stored)
    widened = {}
    for name in fused:
        scales = tensors[f"{name}.weight_scale"].unflatten(0, (len(plain[name]), -1))
        blocks = tensors[f"{name}.weight_packed"].view(*scales.shape, 16)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_config(stored, quantization_config={"quant_method": "mxfp4"})
    edit_weights(stored, lambda t: [t.update(packed), *map(t.pop, fused)])
    edit_weights(twin, lambda t: t.update(widened))
    return stored, twin


def open_weights(folder, mapping=str):
    """As the general path opens them."""
    quantisation = read_quantisation(
        json.loads((folder / "config.json").read_text()), "none", folder
    )
    return SafetensorsWeights(folder, quantisation).renamed(mapping)


def write_tensors(folder, tensors, **config):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(folder, change):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def compressed_tensors(matrices, folder, activations=None, **weights):
    """Rounded to nearest, with scales in float32 so that the library dequantises exactly."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model = torch.nn.Module()
    for module, weight in matrices.items():
        parent, (*path, leaf) = model, module.split(".")
        for name in path:
            if not hasattr(parent, name):
                parent.add_module(name, torch.nn.Module())
            parent = getattr(parent, name)
        parent.add_module(leaf, torch.nn.Linear(*weight.T.shape, bias=False))
        getattr(parent, leaf).weight.data = weight.clone()
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme})
    quantization.apply_quantization_config(model, config)
    for linear in map(model.get_submodule, matrices):
        args, weight = linear.quantization_scheme.weights, linear.weight.data[None]
        whole = {"tensor": weight.shape[1:], "channel": (1, weight.shape[2])}
        tile = whole.get(args.strategy) or args.block_structure or (1, args.group_size)
        low, high = (s * F.max_pool2d(s * weight, tuple(tile), ceil_mode=True) for s in (-1, 1))
        whole_scale = None
        if hasattr(linear, "weight_global_scale"):  # a power of two is exact in its bfloat16
            whole_scale = (448 * 6 / weight.abs().max()).log2().floor().exp2().reshape(1)
            linear.weight_global_scale.data = whole_scale
        scales, zeros = calculate_qparams(low, high, args, whole_scale)
        linear.weight_scale.data = scales.view_as(linear.weight_scale)
        linear.weight_zero_point.data = zeros.view_as(linear.weight_scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(folder)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    compressor.decompress_model(model)
    return tensors, {m: model.get_submodule(m).weight.data.float() for m in matrices}


def transformers_fp8(matrices, folder, **options):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(**options)
    edit_config(folder, quantization_config=config.to_dict())
    quantiser = SimpleNamespace(quantization_config=config)
    tensors = Fp8Quantize(quantiser).convert({f"{m}.weight": w for m, w in matrices.items()})

    def dequantised(module):
        stored = {name: tensors[f"{module}.{name}"] for name in ("weight", "weight_scale_inv")}
        return Fp8Dequantize(quantiser).convert(stored)["weight"].float()

    return tensors, {module: dequantised(module) for module in matrices}


def auto_fp8(matrices, folder):
    """One scale a matrix, without dimensions, and scales for activations and KV beside it."""
    edit_config(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    tensors, dequantised = {}, {}
    for module, weight in matrices.items():
        scale = weight.abs().max() / 448
        values = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors |= {f"{module}.weight": values, f"{module}.weight_scale": scale}
        tensors[f"{module}.input_scale"] = torch.tensor(0.5)
        if module.endswith("k_proj"):
            tensors[module.replace("k_proj", "kv_scale")] = torch.tensor(0.25)
        dequantised[module] = values.float() * scale
    return tensors, dequantised


def modelopt_fp8(matrices, folder):
    tensors, dequantised = auto_fp8(matrices, folder)
    write_modelopt_config(folder, quant_algo="FP8", kv_cache_quant_algo="FP8")
    return tensors, dequantised


def modelopt_nvfp4(matrices, folder):
    packed, dequantised = FP4_FORMATS["ct-nvfp4"](matrices, folder)
    write_modelopt_config(folder, quant_algo="NVFP4", group_size=16)
    tensors = {}
    for module in matrices:
        tensors[f"{module}.weight"] = packed[f"{module}.weight_packed"]
        tensors[f"{module}.weight_scale"] = packed[f"{module}.weight_scale"]
        tensors[f"{module}.weight_scale_2"] = 1 / packed[f"{module}.weight_global_scale"][0]
        tensors[f"{module}.input_scale"] = torch.tensor(0.5)
    return tensors, dequantised


def modelopt_mixed(matrices, folder):
    tensors, dequantised = attention_and_rest(matrices, folder, modelopt_fp8, modelopt_nvfp4)
    layers = {m: {"quant_algo": "FP8" if "attn" in m else "NVFP4"} for m in matrices}
    write_modelopt_config(folder, quant_algo="MIXED_PRECISION", quantized_layers=layers)
    return tensors, dequantised


def write_modelopt_config(folder, **quantization):
    edit_config(folder, quantization_config=None)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))


def attention_and_rest(matrices, folder, attention_form, other_form):
    first = attention_form({m: w for m, w in matrices.items() if "attn" in m}, folder)
    second = other_form({m: w for m, w in matrices.items() if "attn" not in m}, folder)
    return first[0] | second[0], first[1] | second[1]


def deepseek_fp8(matrices, folder, block=(80, 48), suffix="weight_scale_inv"):
    """Scales that are powers of two, of blocks that are cut short at a matrix's edges."""
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": block}
    edit_config(folder, quantization_config=config)
    tensors, dequantised = {}, {}
    for module, weight in matrices.items():
        largest = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
        scales = (largest / 448).log2().ceil().exp2()
        scales *= 2 ** (torch.arange(scales.numel()).view_as(scales) % 3)  # so neighbours differ
        spread = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
        values = (weight / spread).to(torch.float8_e4m3fn)
        tensors[f"{module}.weight"] = values
        tensors[f"{module}.{suffix}"] = scales.to(torch.float8_e8m0fnu)
        dequantised[module] = values.float() * spread
    return tensors, dequantised


def deepseek_fp4(matrices, folder):
    """As DeepSeek-V4 has its experts, beside FP8. transformers dequantises them."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def fp4(matrices, folder):
        packed, _ = FP4_FORMATS["ct-mxfp4"](matrices, folder)
        tensors, dequantised = {}, {}
        for module in matrices:
            values = packed[f"{module}.weight_packed"].view(torch.int8)
            scales = packed[f"{module}.weight_scale"].view(torch.float8_e8m0fnu)
            tensors |= {f"{module}.weight": values, f"{module}.scale": scales}
            widened = Fp8Dequantize(None).convert({"weight": values, "weight_scale_inv": scales})
            dequantised[module] = widened["weight"].float()
        return tensors, dequantised

    fp8 = partial(deepseek_fp8, block=(128, 128), suffix="scale")
    found = attention_and_rest(matrices, folder, fp8, fp4)
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    edit_config(folder, quantization_config=config, expert_dtype="fp4")
    return found


def awq(matrices, folder, group_size=128):
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    edit_config(folder, quantization_config=config | {"zero_point": True})
    tensors, dequantised = {}, {}
    for module, weight in matrices.items():
        groups = torch.arange(weight.shape[1]) // group_size
        values, scales, zeros, dequantised[module] = round_in_groups(weight, groups, 4, False)
        interleaved = torch.arange(len(weight)).view(-1, 4, 2).mT.flatten()  # 0 2 4 6 1 3 5 7
        tensors[f"{module}.qweight"] = pack(values[interleaved].T, 4)
        tensors[f"{module}.qzeros"] = pack(zeros[interleaved].T, 4)
        tensors[f"{module}.scales"] = scales.T
    return tensors, dequantised


def gptq(matrices, folder, bits=4, group_size=128, sym=True, desc_act=False, layout="gptq"):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    config |= {"desc_act": desc_act, "checkpoint_format": layout}
    edit_config(folder, quantization_config=config)
    tensors, dequantised = {}, {}
    for module, weight in matrices.items():
        outputs, inputs = weight.shape
        # Matrices that take the same inputs get the same order, as they do from calibration.
        ranks = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        ranks = ranks if desc_act else torch.arange(inputs)
        groups = ranks // (inputs if group_size == -1 else group_size)
        values, scales, zeros, dequantised[module] = round_in_groups(weight, groups, bits, sym)
        ones = pack(torch.ones_like(zeros.T), bits)
        tensors[f"{module}.qweight"] = pack(values, bits).T
        tensors[f"{module}.qzeros"] = pack(zeros.T, bits) - ones * (layout == "gptq")
        tensors[f"{module}.scales"] = scales.T
        tensors[f"{module}.g_idx"] = groups.int()
        tensors[f"{module}.bias"] = torch.zeros(outputs, dtype=torch.float16)
    return tensors, dequantised


def round_in_groups(weight, groups, bits, is_symmetric):
    """Unsigned values, float16 scales, zero points, and the weights that they stand for."""
    top, members = 2**bits - 1, [weight[:, groups == group] for group in groups.unique()]
    low = torch.stack([member.amin(1) for member in members], 1)
    high = torch.stack([member.amax(1) for member in members], 1)
    scales = ((2 * high.maximum(-low) if is_symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round()
    zeros = zeros.clamp(0, top)
    values = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return values.int(), scales, zeros.int(), (values - zeros[:, groups]) * scales[:, groups]


def pack(values, bits):
    """Each row into 32-bit words, the first value in the lowest bits."""
    fields = values.numpy().astype(np.uint32).reshape(len(values), -1, 32 // bits)
    words = (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(2, dtype=np.uint32)
    return torch.from_numpy(words.view(np.int32))


FP8 = {"num_bits": 8, "type": "float"}
FORMATS = {
    "fp8-block": transformers_fp8,
    "fp8-tensor": partial(transformers_fp8, weight_block_size=None),
    "auto-fp8": auto_fp8,
    "modelopt-fp8": modelopt_fp8,
    "deepseek-fp8": deepseek_fp8,
    "awq": awq,
    "gptq": gptq,
    "gptq-rows": partial(gptq, group_size=-1, sym=False, desc_act=True),
    "gptq-v2": partial(gptq, group_size=32, sym=False, layout="gptq_v2"),
    "gptq-desc-act": partial(gptq, group_size=32, sym=False, desc_act=True),
    "gptq-int8": partial(gptq, bits=8),
    "ct-fp8-tensor": partial(compressed_tensors, activations=FP8, strategy="tensor", **FP8),
    "ct-fp8-channel": partial(compressed_tensors, strategy="channel", **FP8),
    "ct-fp8-block": partial(compressed_tensors, strategy="block", block_structure=[96, 64], **FP8),
    "ct-int8": partial(compressed_tensors, activations={"num_bits": 8}, strategy="channel"),
    "ct-int8-packed": partial(compressed_tensors, group_size=64),
    "ct-int4": partial(compressed_tensors, num_bits=4, group_size=128, actorder="weight"),
    "ct-int4-zeros": partial(compressed_tensors, num_bits=4, group_size=32, symmetric=False),
}
FP4 = {"num_bits": 4, "type": "float"}
NVFP4 = FP4 | {"group_size": 16, "strategy": "tensor_group", "scale_dtype": torch.float8_e4m3fn}
FP4_FORMATS = {  # which only the general path runs
    "ct-nvfp4": partial(compressed_tensors, **NVFP4),
    "ct-mxfp4": partial(compressed_tensors, group_size=32, scale_dtype=torch.uint8, **FP4),
    "modelopt-nvfp4": modelopt_nvfp4,
    "modelopt-mixed": modelopt_mixed,
    "deepseek-fp4": deepseek_fp4,
}
