"""Each format's own library packs a random matrix, and widens it again.

A case is a folder, with the library's tensors for the module `m`, its config, and `expected`: the
library's weights, in the type that it computes them in.
"""

import json
import sys
from pathlib import Path

import torch
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils import model as gptq_versions
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.quantization.qtensor import FP8QTensor
from safetensors.torch import save_file
from transformers import AwqConfig, FbgemmFp8Config, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

OUTPUTS, INPUTS, GROUP = 32, 96, 32
FP8 = torch.float8_e4m3fn


def weights(dtype):
    return (torch.randn(OUTPUTS, INPUTS) * 0.05).to(dtype)


def scales_for(bits, *shape, dtype=torch.float16):
    return ((torch.rand(shape) + 1) * 0.1 / 2 ** (bits - 1)).to(dtype)


def groups(is_shuffled, size=GROUP):
    index = torch.randperm(INPUTS) if is_shuffled else torch.arange(INPUTS)
    return (index // size).int()


def layer_on_grid(bits, scales, zeros, index):
    """AutoAWQ and GPTQModel pack weights that their quantisers have rounded already."""
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
    codes = torch.randint(2**bits, (OUTPUTS, INPUTS))
    layer.weight.data = (codes - zeros[:, index]) * scales[:, index].float()
    return layer


def awq():
    scales, zeros = scales_for(4, OUTPUTS, 3), torch.randint(16, (OUTPUTS, 3))
    layer = layer_on_grid(4, scales, zeros, groups(False))
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales.T, zeros=zeros.T)
    widened = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP)
    return AwqConfig(group_size=GROUP).to_dict(), packed.state_dict(), widened.T


def gptq(bits, sym=False, desc_act=False, group_size=GROUP, version="gptq"):
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config = QuantizeConfig(**settings, format=version, offload_to_disk=False)
    index = groups(desc_act, INPUTS if group_size == -1 else group_size)
    scales = scales_for(bits, OUTPUTS, int(index.max()) + 1)
    zeros = torch.randint(2**bits, scales.shape)
    zeros[3, 0] = 0  # The first version cannot store it without borrowing.
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
    packed = TorchLinear(**settings, in_features=INPUTS, out_features=OUTPUTS)
    packed.pack_original(layer_on_grid(bits, scales, zeros, index), scales, zeros, index)
    widened = packed.dequantize_weight().T
    if version == "gptq":
        gptq_versions.convert_gptq_v2_to_v1_format_module(packed, config)
    names = "qweight", "qzeros", "scales", "g_idx"
    return config.to_dict() | {"meta": None}, {x: getattr(packed, x) for x in names}, widened


def compressed(layout, dtype=torch.bfloat16, **settings):
    arguments = QuantizationArgs(**settings)
    grid = {
        "tensor": (1,),
        "channel": (OUTPUTS, 1),
        "group": (OUTPUTS, INPUTS // GROUP),
        "block": (2, 3),
    }[arguments.strategy]
    bits = arguments.num_bits
    given = {"scale": scales_for(bits, *grid, dtype=dtype)}
    if not arguments.symmetric:
        given["zero_point"] = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), grid).char()
    if arguments.actorder == "group":
        given["g_idx"] = groups(True)
    compressor = BaseCompressor.load_from_registry(layout)
    tensors = {f"weight_{name}": x for name, x in given.items()}
    tensors |= compressor.compress_weight(weights(dtype), **given, quantization_args=arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout)
    return config.model_dump(), tensors, compressor.decompress_weight(tensors, arguments)


def transformers_fp8(config, name, scales):
    codes = (torch.randn(OUTPUTS, INPUTS) * 80).to(FP8)
    widened = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return config.to_dict(), {"weight": codes, name: scales}, widened


def modelopt(algorithm, axis=None, block=None):
    sizes = block and {-1: block, -2: block}
    packed, scales = FP8QTensor.quantize(weights(torch.float32), axis=axis, block_sizes=sizes)
    widened = packed.dequantize(scale=scales, block_sizes=sizes)
    described = {"quantization": {"quant_algo": algorithm, "group_size": block}}
    # As its exporter shapes them.
    scales = scales[:, None, :, None] if block else scales.squeeze()
    tensors = {"weight": packed._quantized_data, "weight_scale": scales}
    return convert_hf_quant_config_format(described), tensors, widened


def cases():
    yield "awq", awq()
    yield "gptq-4", gptq(4, sym=True)
    yield "gptq-4-zeros-act-order", gptq(4, desc_act=True)
    yield "gptq-4-short-last-group", gptq(4, desc_act=True, group_size=64)
    yield "gptq-8-zeros-by-column", gptq(8, group_size=-1)
    yield "gptq-v2-4", gptq(4, version="gptq_v2")
    yield "gptq-v2-8-act-order", gptq(8, sym=True, desc_act=True, version="gptq_v2")
    packed, in_groups = "pack-quantized", {"strategy": "group", "group_size": GROUP}
    yield "w4a16", compressed(packed, num_bits=4, **in_groups)
    yield "w4a16-zeros", compressed(packed, num_bits=4, symmetric=False, **in_groups)
    yield "w4a16-act-order", compressed(packed, num_bits=4, actorder="group", **in_groups)
    yield "w4a16-by-column", compressed(packed, torch.float32, num_bits=4, strategy="channel")
    yield "w8a16", compressed(packed, torch.float16, **in_groups)
    yield "w8a16-zeros-by-column", compressed(packed, symmetric=False, strategy="channel")
    yield "w8a8", compressed("int-quantized", strategy="channel")
    yield "w8a8-zeros-by-tensor", compressed("int-quantized", symmetric=False, strategy="tensor")
    for strategy, block in {"tensor": None, "channel": None, "block": [16, 32]}.items():
        settings = {"type": "float", "strategy": strategy, "block_structure": block}
        yield f"compressed-fp8-{strategy}", compressed("float-quantized", **settings)
    by_block, inverse = FineGrainedFP8Config(weight_block_size=(16, 32)), "weight_scale_inv"
    by_tensor = FineGrainedFP8Config("static", weight_block_size=None)
    exponents = torch.randint(112, 118, (2, 3), dtype=torch.uint8)
    yield "fp8-block", transformers_fp8(by_block, inverse, scales_for(8, 2, 3, dtype=torch.float32))
    yield "fp8-exponents", transformers_fp8(by_block, inverse, exponents)
    yield "fp8-tensor", transformers_fp8(by_tensor, inverse, torch.tensor(1e-3).bfloat16())
    by_column = scales_for(8, OUTPUTS, 1, dtype=torch.float32)
    yield "fbgemm", transformers_fp8(FbgemmFp8Config(), "weight_scale", by_column)
    yield "modelopt-tensor", modelopt("FP8")
    yield "modelopt-column", modelopt("FP8_PER_CHANNEL_PER_TOKEN", axis=0)
    yield "modelopt-short-last-block", modelopt("FP8_PB_WO", block=64)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (config, tensors, widened) in cases():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(
            json.dumps({"quantization_config": config}, default=str)
        )
        tensors = {f"m.{kind}": x for kind, x in tensors.items()} | {"expected": widened}
        save_file({k: x.contiguous() for k, x in tensors.items()}, folder / "model.safetensors")
