"""Words the result of a dry run."""

from megaloom.tools.dry_run.run import DryRun
from megaloom.tools.text_table import text_table
from megaloom.training.footprint.kinds import memory_unit, size_text


def summarize(run: DryRun) -> str:
    layout, train = run.layout, run.config.train
    routing = " Routing is taken to be balanced." if run.config.model.sparse_passes else ""
    peak = max(report.memory.total for report in run.ranks)
    name, unit = memory_unit(peak)
    paragraphs = [
        f"Dry run of {run.parameters:,} parameters in {train.precision} on {layout.world_size:,} GPUs: {layout}.\n"
        f"Microbatches a step: {run.microbatches}.{routing}\n"
        "Every figure is a prediction from tensor shapes. No GPU was used.",
        _memory_table(run, name, unit),
        _traffic_table(run),
        f"The step ran with no shape or layout error. Predicted peak: {peak / unit:.1f} {name} of tensors on a GPU, "
        "without torch.compile.\nLeave room for the CUDA context, NCCL's buffers and fragmentation.",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _memory_table(run: DryRun, name: str, unit: int) -> str:
    rows = []
    for index, report in enumerate(run.ranks):
        sizes = [f"{size / unit:.1f}" for size in (*report.memory, report.memory.total)]
        rows.append([index, report.rank, report.layers, *sizes])
    headers = ["pipeline rank", "rank", "layers", "weights", "gradients", "optimizer", "activations", "peak"]
    return f"Predicted memory, {name}\n{text_table(headers, rows)}"


def _traffic_table(run: DryRun) -> str:
    rows = []
    for key in sorted({key for report in run.ranks for key in report.traffic.flows}):
        flows = [report.traffic.flows[key] for report in run.ranks if key in report.traffic.flows]
        busiest = max(flows, key=lambda flow: flow.sent_bytes)
        sizes = busiest.sent_bytes, busiest.exposed_bytes, busiest.sent_bytes - busiest.exposed_bytes
        rows.append([*key, f"{busiest.calls:,}", *map(size_text, sizes)])
    table = text_table(["group", "operation", "calls", "sent", "exposed", "beside compute"], rows)
    heading = "Predicted traffic in a step, from the rank that sends the most of each kind"
    return f"{heading}\n{table}" if rows else ""
