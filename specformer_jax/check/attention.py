"""This platform's attention kernel against XLA, at every family's head size."""

import itertools

import jax

from specformer_jax.check.finding import Finding
from specformer_jax.ops.attention.trial import PASSES, Heads, attention_errors, describe_difference
from specformer_jax.ops.cpu import KernelsUnavailableError
from specformer_jax.ops.select import kernels_for, wants_kernels

# As in SmolLM2-135M, Qwen3-8B and Gemma 3 12B. The other families have one of these sizes too.
HEADS = (Heads(9, 3, 64), Heads(32, 8, 128), Heads(16, 8, 256))


def check_attention(device: jax.Device) -> Finding:
    if not wants_kernels():
        return Finding("skipped", "SPECFORMER_BACKEND=xla leaves no kernel in use.")
    dtypes = ["float32", "bfloat16"] if device.platform == "cpu" else ["bfloat16"]
    errors, faults, notes = {}, [], []
    for dtype, heads in itertools.product(dtypes, HEADS):
        case = f"{heads} in {dtype}"
        try:
            backend = kernels_for(device.platform, dtype)
            errors[case] = attention_errors(backend, device, heads, dtype, list(PASSES))
        except KernelsUnavailableError as reason:
            return Finding("skipped", f"XLA stands in for the CPU kernels: {reason}")
        except NotImplementedError as reason:  # As cuDNN says of wide heads before Hopper.
            notes.append(f"XLA stands in for {case}: {reason}")
        else:
            if difference := describe_difference(errors[case]):
                faults.append(f"{backend.attention.name}, {case}: {difference}.")
    if not errors:
        return Finding("failed", "\n".join(notes))
    summary = f"{backend.attention.name} and XLA agree in {len(errors) * len(PASSES)} cases."
    return Finding.of(faults, "\n".join([summary, *notes]), shares_of_tolerance=errors)
