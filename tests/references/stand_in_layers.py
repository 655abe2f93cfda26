"""Lets vLLM's and SGLang's model files build and load a head with no GPU.

The files that are named run as they are. Every other module of the engine is replaced: its layers
by weights of the right shape that start as NaN, and all else by something that does nothing.
"""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType, SimpleNamespace

import torch
from torch import nn


class _Nothing:
    def __call__(self, *inputs, **_):
        """As a decorator, it changes nothing."""
        is_decorator = len(inputs) == 1 and hasattr(inputs[0], "__qualname__")
        return inputs[0] if is_decorator else self

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __bool__(self):
        return False

    def __mro_entries__(self, _):
        return (type("Absent", (), {}),)

    def __instancecheck__(self, _):
        return False

    def __iter__(self):
        return iter(())

    __getitem__ = __or__ = __ror__ = __enter__ = __exit__ = lambda self, *_: self


NOTHING = _Nothing()


def load_part(weight, stored, part=None):
    rows = getattr(weight, "parts", {}).get(getattr(stored, "shard_id", part), slice(None))
    if weight.data[rows].shape != stored.shape:
        raise ValueError(f"It expects {weight.data[rows].shape}, and is given {stored.shape}.")
    weight.data[rows] = stored


class Weights(nn.Module):
    quant_method = NOTHING

    def __init__(self, parts, *shape, bias=False):
        super().__init__()
        ends = torch.tensor(list(parts.values())).cumsum(0).tolist()
        for name, rest in {"weight": shape, **({"bias": ()} if bias else {})}.items():
            weight = nn.Parameter(torch.full((ends[-1], *rest), torch.nan), requires_grad=False)
            weight.parts = {
                k: slice(end - n, end) for (k, n), end in zip(parts.items(), ends, strict=True)
            }
            weight.weight_loader = load_part
            self.register_parameter(name, weight)


def _linear(input_size, output_size, bias=True, **_):
    return Weights({None: output_size}, input_size, bias=bias)


def _merged(input_size, output_sizes, bias=True, **_):
    return Weights(dict(enumerate(output_sizes)), input_size, bias=bias)


def _qkv(hidden_size, head_size, total_num_heads, total_num_kv_heads, bias=True, **_):
    q, kv = total_num_heads * head_size, total_num_kv_heads * head_size
    return Weights({"q": q, "k": kv, "v": kv}, hidden_size, bias=bias)


class _Table(Weights):
    def __init__(self, rows, width, **_):
        super().__init__({None: rows}, width)


_ONE_DEVICE = SimpleNamespace(tp_size=1, attn_tp_size=1, tp_rank=0, pp_group=NOTHING)
LAYERS = {
    "RMSNorm": lambda size, **_: Weights({None: size}),
    **dict.fromkeys(["ReplicatedLinear", "RowParallelLinear", "ColumnParallelLinear"], _linear),
    "MergedColumnParallelLinear": _merged,
    "QKVParallelLinear": _qkv,
    **dict.fromkeys(["VocabParallelEmbedding", "ParallelLMHead"], _Table),
    "default_weight_loader": load_part,
    "get_tensor_model_parallel_world_size": lambda: 1,
    "get_parallel": lambda: _ONE_DEVICE,
    "add_prefix": lambda name, prefix: f"{prefix}.{name}",
}


def import_only(source, package, modules, **replacements):
    """`source` is the folder of an unpacked wheel, and `modules` are those to be run."""

    class Finder:
        def find_spec(self, name, *_):
            if name in modules:
                path = str(source / f"{name.replace('.', '/')}.py")
                return ModuleSpec(name, SourceFileLoader(name, path), origin=path)
            return (
                ModuleSpec(name, self, is_package=True) if name.split(".")[0] == package else None
            )

        def create_module(self, spec):
            return ModuleType(spec.name)

        def exec_module(self, module):
            given = LAYERS | replacements
            module.__getattr__ = lambda name: given.get(name) or getattr(NOTHING, name)

    sys.meta_path.insert(0, Finder())
