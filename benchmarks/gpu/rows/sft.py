"""Full fine-tuning of a Llama on chats, against Transformers' Trainer."""

import synthetic

from gpu.bench import Bench, why_skipped
from gpu.results import Comparison, Findings
from kfp_trainjob.contract.events import report_interval


def run(bench: Bench) -> Findings:
    size, batch = bench.size, bench.size.chat_batch
    model = synthetic.write_llama(bench.folder / "llama", size.llama, bench.device)
    chats = synthetic.write_chats(
        bench.folder / "chats",
        size.llama,
        train=size.chats,
        held_out=batch,
        tokens=size.chat_tokens,
    )
    steps = size.chats // batch
    first = report_interval(steps)  # The first step after which ours prints a line.

    params = {"model": str(model), "data": str(chats), "task": "sft", "method": "full"}
    params |= {"epochs": 1, "batch_size": batch, "max_length": size.chat_tokens}
    stock = [model, chats / "train.jsonl", size.chat_tokens, "longest", "--task", "sft"]
    stock += ["--batch-size", batch, "--mark-every", first]
    sides = {"ours": lambda: bench.train("text", params)}
    if not (skipped := why_skipped("accelerate")):
        sides["trainer"] = lambda: bench.baseline("hf_trainer.py", *stock, under_torchrun=False)

    marks = f"step {first}/{steps}", f"step {steps}/{steps}"
    rates = {
        side: [(steps - first) * batch / log.between(*marks) for log in logs]
        for side, logs in bench.in_turns(sides).items()
    }
    work = f"SFT of a Llama on {size.chats:,} chats, chats a second"
    baseline = "Transformers' `Trainer`, dynamic padding"
    return Findings([Comparison(work, baseline, rates["ours"], rates.get("trainer", []), skipped)])
