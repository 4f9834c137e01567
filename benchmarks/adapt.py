"""Measures `adapt` on a GPU: the speed and memory of a training step, and the loss over 200 steps.

`python benchmarks/adapt.py FOLDER` writes adapt.md and adapt.png there. It needs flash-linear-attention, liger-kernel
and matplotlib.
"""

import gc
import importlib.metadata
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import torch

WAYS = {
    "Uncompiled": None,
    "Uncompiled, captured in a CUDA graph by hand": None,
    "`torch.compile`, with breaks": {},
    "`adapt`, `fullgraph=True`": {"fullgraph": True},
    '`adapt`, `mode="reduce-overhead"`': {"fullgraph": True, "mode": "reduce-overhead"},
}
TRAININGS = {"uncompiled": None, "uncompiled again": None, "adapted": {"fullgraph": True, "mode": "reduce-overhead"}}
BATCHES, STEPS, VOCABULARY = (1, 8), 200, 4096


def layers(count, width):
    from fla.models.gla.configuration_gla import GLAConfig
    from fla.models.gla.modeling_gla import GLABlock
    from triton.runtime.autotuner import Autotuner

    for tuner in gc.get_objects():  # autotuning would take minutes, and could pick other kernels in each process
        if issubclass(type(tuner), Autotuner):
            del tuner.configs[1:]
    config = GLAConfig(hidden_size=width, num_heads=4, use_short_conv=True)
    return torch.nn.ModuleList(GLABlock(config, number) for number in range(count))


def through(blocks, hidden):
    for block in blocks:
        hidden = block(hidden)[0]
    return hidden


def prepared(function, options):
    if options is None:
        return function
    if options:
        import compilecheck

        compilecheck.adapt("fla")
        compilecheck.adapt("liger_kernel")
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=False, **options)


def time_step(way, all_are_warm, turn):
    """Return the milliseconds and the peak mebibytes of a step, for each batch size."""
    blocks = layers(8, 1024).to("cuda", torch.bfloat16)
    loss = prepared(lambda hidden: through(blocks, hidden).float().square().mean(), WAYS[way])

    def step_for(batch):
        hidden = torch.randn(batch, 2048, 1024, device="cuda", dtype=torch.bfloat16)

        def step():
            blocks.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            loss(hidden).backward()

        for _ in range(4):
            step()
        if "by hand" not in way:
            return step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return lambda hidden=hidden: graph.replay()

    def measured(step):
        torch.cuda.reset_peak_memory_stats()
        times = []
        for _ in range(15):
            torch.cuda.synchronize()
            began = time.perf_counter()
            step()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return 1e3 * statistics.median(times), torch.cuda.max_memory_allocated() / 2**20

    try:
        steps = list(map(step_for, BATCHES))
    finally:
        all_are_warm.wait()
    with turn:
        return list(map(measured, steps))


def train(name, all_are_warm):
    """Return the loss and the allocated mebibytes after each step. Each token follows from the two before it."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    torch.manual_seed(0)
    blocks, embedding = layers(2, 256), torch.nn.Embedding(VOCABULARY, 256)
    norm, head = torch.nn.RMSNorm(256), torch.nn.Linear(256, VOCABULARY, bias=False)
    model, criterion = torch.nn.ModuleList([blocks, embedding, norm, head]), LigerFusedLinearCrossEntropyLoss()
    optimizer = torch.optim.AdamW(model.to("cuda", torch.bfloat16).parameters(), 1e-3)
    batches = (
        torch.randint(VOCABULARY, (STEPS, 16, 1)) + torch.randint(1, 4, (STEPS, 16, 1)) * torch.arange(257)
    ).cuda()

    def loss_of(tokens):
        hidden = norm(through(blocks, embedding(tokens[:, :-1])))
        return criterion(head.weight, hidden.flatten(0, 1), tokens[:, 1:].flatten())

    compiled, history = prepared(loss_of, TRAININGS[name]), []
    try:
        for tokens in batches % VOCABULARY:
            optimizer.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            loss = compiled(tokens.clone())
            loss.backward()
            optimizer.step()
            history.append((loss.item(), torch.cuda.memory_allocated() / 2**20))
    finally:
        all_are_warm.wait()
    return history


def plot(path, histories):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for column, (panel, label) in enumerate(zip(panels, ("loss", "allocated MiB"), strict=True)):
        for (name, history), style in zip(histories.items(), ("-", "--", ":"), strict=True):
            panel.plot([row[column] for row in history], style, label=name)
        panel.set(xlabel="step", ylabel=label, ylim=(0, 1.1 * panel.get_ylim()[1]))
    panels[0].legend()
    figure.savefig(path, dpi=110)


def report(steps, histories):
    plain, by_hand, _, adapted, graphed = steps.values()
    packages = ("torch", "triton", "flash-linear-attention", "liger-kernel")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    losses = {name: [loss for loss, _ in history] for name, history in histories.items()}
    yield "# What `adapt` gains\n"
    yield f"`python benchmarks/adapt.py reports` writes this page. {torch.cuda.get_device_name()}; {versions}."
    yield "Each Triton kernel keeps its first autotune configuration.\n\n## A training step\n"
    yield "A step is the forward and backward of 8 fla GLA blocks, 1,024 wide, on 2,048 tokens in bf16. Each figure is"
    yield "the median of 15 steps.\n\n| Run | Batch 1 | Batch 8 |\n|---|---|---|"
    yield from (f"| {way} | {small[0]:.1f} ms | {large[0]:.1f} ms |" for way, (small, large) in steps.items())
    yield "\n| Ratio | Measured | Target |\n|---|---|---|"
    for what, ratio, target in (
        ("Time with CUDA graphs, over the capture by hand, batch 1", graphed[0][0] / by_hand[0][0], 1.3),
        ("Time with CUDA graphs, over the capture by hand, batch 8", graphed[1][0] / by_hand[1][0], 1.05),
        ("Time without CUDA graphs, over uncompiled, batch 1", adapted[0][0] / plain[0][0], 0.9),
        ("Peak memory without CUDA graphs, over uncompiled, batch 8", adapted[1][1] / plain[1][1], 1.1),
    ):
        yield f"| {what} | {ratio:.2f} | {target} |"
    yield f"\n## {STEPS} steps of training\n"
    yield "The model has 2 GLA blocks and Liger's fused loss, in bf16, and learns arithmetic sequences. The adapted run"
    yield 'uses `mode="reduce-overhead"`.\n\n![The loss and the allocated memory at each step](adapt.png)\n'
    yield "| Run | First loss | Last loss | Largest difference from the first run | MiB at step 10 | MiB at the end |"
    yield "|---|---|---|---|---|---|"
    for name, history in histories.items():
        gap = max(abs(loss / first - 1) for loss, first in zip(losses[name], losses["uncompiled"], strict=True))
        cells = f"{history[0][0]:.4f} | {history[-1][0]:.4f} | {gap:.2%} | {history[9][1]:.1f} | {history[-1][1]:.1f}"
        yield f"| {name} | {cells} |"
    yield f"\nOne step of bf16 is up to {torch.finfo(torch.bfloat16).eps:.2%} of a value."


def main(folder):
    context, count = multiprocessing.get_context("spawn"), len(WAYS) + len(TRAININGS)
    with context.Manager() as manager, context.Pool(count) as pool:
        all_are_warm, turn = manager.Barrier(count), manager.Lock()
        timings = {way: pool.apply_async(time_step, (way, all_are_warm, turn)) for way in WAYS}
        trainings = {name: pool.apply_async(train, (name, all_are_warm)) for name in TRAININGS}
        steps, histories = ({name: job.get() for name, job in jobs.items()} for jobs in (timings, trainings))
    plot(folder / "adapt.png", histories)
    (folder / "adapt.md").write_text("\n".join(report(steps, histories)) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
