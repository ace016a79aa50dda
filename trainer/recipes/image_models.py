"""Builds any classifier of torchvision or timm, with its input normalisation inside."""

import importlib.util

import torch
from torch import Tensor, nn

from kfp_trainjob.contract.errors import UsageError, did_you_mean

_IMAGENET: dict[str, tuple[float, ...]] = {
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "input_size": (224,),
}
_WITH_AUX_HEADS = {"inception_v3": 299, "googlenet": 224}


class Classifier(nn.Module):
    """Takes float32 RGB images of shape (batch, 3, side, side) in 0..1, and gives logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, arch: str, classes: int, *, pretrained: bool) -> None:
        super().__init__()
        build = _from_torchvision if _is_in_torchvision(arch) else _from_timm
        try:
            self.net = build(arch, classes, pretrained)
        except (OSError, RuntimeError) as error:
            what = f"{arch} with its weights" if pretrained else arch
            raise UsageError(
                f"Cannot get {what}: {str(error)[:300]}",
                fix="Without the internet, fill $TORCH_HOME or $HF_HOME, or set pretrained=false.",
            ) from error
        trained_with = settings(arch)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(trained_with[name]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.net((images - self.mean) / self.std)
        return logits


def settings(arch: str) -> dict[str, tuple[float, ...]]:
    """Return the mean, standard deviation and input size that the architecture was trained with."""
    if _is_in_torchvision(arch):
        return _IMAGENET | {"input_size": (_WITH_AUX_HEADS.get(arch, 224),)}
    import timm

    found = timm.get_pretrained_cfg(arch.removeprefix("timm/"))
    return {name: getattr(found, name, usual) for name, usual in _IMAGENET.items()}


def _is_in_torchvision(arch: str) -> bool:
    from torchvision import models

    known = list(models.list_models(models))
    if arch in known:
        return True
    fix = "For timm's models, install the extra 'timm', or begin the name with timm/ on a cluster."
    if importlib.util.find_spec("timm"):
        import timm

        known, fix = [*known, *timm.list_models(), *timm.list_pretrained()], ""
        if arch.removeprefix("timm/") in known:
            return False
    near = did_you_mean(arch, known)
    raise UsageError(f"There is no model {arch!r}.", fix=f"{near}{fix}".strip() or "Correct arch.")


def _from_torchvision(arch: str, classes: int, pretrained: bool) -> nn.Module:
    from torchvision import models

    without_aux = {"aux_logits": False, "init_weights": True, "transform_input": True}
    options = without_aux if arch in _WITH_AUX_HEADS else {}
    net: nn.Module = models.get_model(arch, num_classes=classes, **options)
    if pretrained:
        given = models.get_model(arch, weights="DEFAULT", progress=False).state_dict()
        own = net.state_dict()  # Every tensor but the head's has the same shape.
        fitting = {k: v for k, v in given.items() if k in own and v.shape == own[k].shape}
        net.load_state_dict(fitting, strict=False)
    return net


def _from_timm(arch: str, classes: int, pretrained: bool) -> nn.Module:
    import timm

    name = arch.removeprefix("timm/")
    net: nn.Module = timm.create_model(name, pretrained=pretrained, num_classes=classes)
    return net
