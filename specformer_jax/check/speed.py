"""What a decode step costs, plain and with fixed and shared drafts."""

import statistics

from specformer_jax.bench.step_timer import SharedBudget, StepTimer
from specformer_jax.check.finding import Finding
from specformer_jax.check.workload import Workload
from specformer_jax.models.mesh import DATA

# Both verify two drafts a row.
FIXED, SHARED = 2, SharedBudget(k=4, per_row=2)
ROUNDS = 3


def check_speed(workload: Workload) -> Finding:
    """A slow step is no fault. The timer raises if one overflows or leaves work out."""
    model = workload.load(workload.whole)
    timer = StepTimer(model, workload.config.head, [FIXED, SHARED], workload.context)
    lines, steps, shards = [], [], model.mesh.shape[DATA]
    for batch in sorted({size + -size % shards for size in workload.batch_sizes}):
        plain, fixed, shared = costs = list(timer.measure(batch, ROUNDS))
        lines.append(
            f"Batch {batch:3}: plain {1e3 * statistics.median(plain.seconds):6.2f} ms, "
            f"--k {FIXED} {fixed.theta:.2f}x, "
            f"--k {SHARED.k} --draft-budget {SHARED.per_row} {shared.theta:.2f}x"
        )
        steps += [vars(cost) | {"theta": cost.theta} for cost in costs]
    return Finding("passed", "\n".join(lines), {"context": workload.context, "steps": steps})
