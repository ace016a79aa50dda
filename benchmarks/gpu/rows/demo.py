"""The `classifier` pipeline against the script of Kubeflow's getting-started guide."""

import synthetic

from gpu.bench import Bench
from gpu.results import Comparison, Findings

EPOCHS, BATCH_SIZE = 3, 100  # The guide's, and the pipeline's defaults.


def run(bench: Bench) -> Findings:
    images = bench.size.idx_images
    data = synthetic.write_idx_files(bench.folder / "data", train=images, test=images // 6)
    logs = bench.in_turns(
        {
            "ours": lambda: bench.run("classifier", data_dir=data, num_nodes=1, gpus=bench.gpus),
            "guide": lambda: bench.baseline("guide.py", data),
        }
    )
    ours, guide, baseline = logs["ours"], logs["guide"], "The guide's script"
    seen = EPOCHS * images
    rates = Comparison(
        f"The demo on {images:,} images, images a second",
        baseline,
        [seen / log.between("Training on", f"Saved step {seen // BATCH_SIZE} ") for log in ours],
        [seen / log.between("Training on", "Done") for log in guide],
    )
    seconds = Comparison(
        "The whole pipeline with evaluation and export, seconds",
        f"{baseline}, which only trains",
        [log.seconds for log in ours],
        [log.seconds for log in guide],
    )
    return Findings([rates, seconds])
