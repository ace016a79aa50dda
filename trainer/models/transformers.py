"""The adapter for a Hugging Face model that the text recipe has tuned."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn

from kfp_trainjob.contract.models.options import ModelOptions
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.storage.checkpoints.commit_protocol import Committed
from kfp_trainjob.trainer.data import batches
from kfp_trainjob.trainer.data.arrays import Array
from kfp_trainjob.trainer.distributed import pick_device
from kfp_trainjob.trainer.evaluation.scores import MetricFunction
from kfp_trainjob.trainer.models import loading
from kfp_trainjob.trainer.models.formats import Format, Predict, TensorSpec
from kfp_trainjob.trainer.models.torch import TorchModel, write_onnx
from kfp_trainjob.trainer.recipes import text, text_models, tokenizing

_INPUTS = ("input_ids", "attention_mask")


@contextlib.contextmanager
def open_model(
    source: Committed, options: ModelOptions, scratch: Path, step_code: bytes | None
) -> Iterator["TextClassifier"]:
    with loading.rebuild(source, options, scratch, step_code) as found, torch.no_grad():
        kind = LanguageModel if isinstance(found.model, text_models.Answering) else TextClassifier
        yield kind(found.record, found.origin, found.weights, found.model, found.recipe)


class TextClassifier(TorchModel):
    model: text_models.Tuned
    auto_class, default_format_count = "AutoModelForSequenceClassification", 2

    def batches(self, data: object, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return super().batches(data, min(size, self.recipe.batch_size if self.recipe else size))

    def random_batch(self, spec: TensorSpec, size: int) -> Array:
        """Give each batch size another length, and pad the first row, to test both in an export."""
        shape, words = (size, 5 + 2 * size), len(self.model.tokenizer) // 2
        ids = numpy.random.default_rng(size).integers(words // 4, words, shape)
        ids[0, -2:] = text_models.PAD
        return ids

    def input_specs(self, spec: TensorSpec) -> list[dict[str, object]]:
        return [{"name": name, "dtype": "int64", "shape": ["batch", "length"]} for name in _INPUTS]

    def predict_arrays(self, batch: Array) -> list[Array]:
        return self._predictor(self.model.net)(batch)

    def formats(self) -> Mapping[str, Format]:
        return {
            "transformers": Format(self._write_folder, self._read_folder, tolerance=1e-3),
            "onnx": Format(self._write_graph, self._read_graph, tolerance=1e-3),
        }

    def _predictor(self, net: nn.Module) -> Predict:
        return lambda batch: [batches.as_array(self.model.logits(net, torch.tensor(batch)))]

    def _write_folder(self, _: Array, folder: Path) -> None:
        self.model.merged().save_pretrained(folder)
        self.model.tokenizer.save_pretrained(folder)

    def _read_folder(self, folder: Path) -> Predict:
        sample, path = "A text, with Ünïcode.", str(folder.absolute())
        reloaded = text_models.from_pretrained("AutoTokenizer", path)
        if reloaded(sample) != self.model.tokenizer(sample):
            raise ValueError("The tokenizer gives other ids.")
        return self._predictor(text_models.from_pretrained(self.auto_class, path).eval())

    def _write_graph(self, example: Array, folder: Path) -> None:
        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim.AUTO}
        arguments = self.model.arguments(torch.tensor(example))
        write_onnx(_Logits(self.model.merged()).eval(), arguments, sizes, ["output"], folder)

    def _read_graph(self, folder: Path) -> Predict:
        import onnxruntime

        session = onnxruntime.InferenceSession(folder / "model.onnx")

        def predict(batch: Array) -> list[Array]:
            arguments = self.model.arguments(torch.tensor(batch))
            return list(session.run(None, {key: each.numpy() for key, each in arguments.items()}))

        return predict


class LanguageModel(TextClassifier):
    """Predicts each example's loss, correct tokens and length, for the tuned and base model."""

    model: text_models.Answering
    auto_class = "AutoModelForCausalLM"

    @functools.cached_property
    def _base(self) -> nn.Module | None:
        """The base model, or None if its tokenizer has changed and it cannot read these ids."""
        name = self.model.name
        if tokenizing.load(name).get_vocab() != self.model.tokenizer.get_vocab():
            logger.info(f"{name} has another tokenizer now, so there are no base_ scores.")
            return None
        base: nn.Module = text_models.from_pretrained(self.auto_class, name, dtype=torch.float32)
        return base.to(pick_device()).eval()

    def predict(self, inputs: Tensor) -> Tensor:
        nets, ids = (self.model.net, self._base), inputs.to(pick_device())
        return torch.cat([self.model.tally(net, ids) for net in nets if net is not None], 1).cpu()

    def recipe_metrics(self) -> MetricFunction:
        def scores(tallies: Tensor, _: Tensor) -> dict[str, Tensor]:
            if self._base is None:
                return text.answer_scores(tallies)
            base = {"loss": text.mean_loss(tallies[:, 3:]), **text.answer_scores(tallies[:, 3:])}
            return text.answer_scores(tallies) | {f"base_{name}": base[name] for name in base}

        return scores

    def formats(self) -> Mapping[str, Format]:
        return {"transformers": super().formats()["transformers"]}


class _Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.net(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        logits: Tensor = output.logits
        return logits
