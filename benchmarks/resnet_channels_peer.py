"""Torch-Pruning on the example's ResNet, for `benchmarks.resnet_channels`. It needs no JAX.

Run as `python resnet_channels_peer.py FILE SHARE`. FILE is an `.npz` of the Flax variables, by
path, and of the data. It prints a JSON record for each importance and scope.
"""

import copy
import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch_pruning as tp
from torch import nn
from torch.nn import functional

IMPORTANCES = {
    "magnitude": tp.importance.GroupMagnitudeImportance,
    "batch-norm scale": tp.importance.BNScaleImportance,
    "LAMP": tp.importance.LAMPImportance,
    "FPGM": tp.importance.FPGMImportance,
    "Taylor": tp.importance.GroupTaylorImportance,
    "Hessian": tp.importance.GroupHessianImportance,
    "activation": tp.importance.ActivationImportance,
}
SCOPES = {
    "local": {},
    "global": {"global_pruning": True},
    "isomorphic": {"global_pruning": True, "isomorphic": True},
}
BATCH = 128


class ResNet(nn.Module):
    """The example's model, with its weights. The layers have their Flax names."""

    def __init__(self, arrays: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        for i in range(6):
            kernel, name = arrays[f"params/Conv_{i}/kernel"], f"BatchNormAddAct_{i}"
            *_, inputs, outputs = kernel.shape
            stride, padding = (1, 1) if i % 3 else (2, 0)
            conv = nn.Conv2d(inputs, outputs, 3, stride, padding, bias=False)
            conv.weight.data = kernel.permute(3, 2, 0, 1).contiguous()
            norm = nn.BatchNorm2d(outputs, momentum=None)
            norm.weight.data = arrays[f"params/{name}/scale"]
            norm.bias.data = arrays[f"params/{name}/bias"]
            norm.running_mean = arrays[f"batch_stats/{name}/mean"]
            norm.running_var = arrays[f"batch_stats/{name}/var"]
            self.add_module(f"Conv_{i}", conv)
            self.add_module(name, norm)
        kernel = arrays["params/Dense_0/kernel"]
        self.Dense_0 = nn.Linear(*kernel.shape)
        self.Dense_0.weight.data = kernel.T.contiguous()
        self.Dense_0.bias.data = arrays["params/Dense_0/bias"]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        def layer(i: int, x: torch.Tensor) -> torch.Tensor:
            return getattr(self, f"BatchNormAddAct_{i}")(getattr(self, f"Conv_{i}")(x))

        x = images[:, None]
        for i in (0, 3):
            x = layer(i, functional.pad(x, (0, 1, 0, 1))).relu()  # "SAME" pads the end alone here.
            x = (x + layer(i + 2, layer(i + 1, x).relu())).relu()
        return self.Dense_0(x.mean((2, 3)))


def flops(model: ResNet) -> int:
    weights = [m.weight for m in model.children() if isinstance(m, nn.Conv2d | nn.Linear)]
    positions = [14**2] * 3 + [7**2] * 3 + [1]
    return 2 * sum(weight.numel() * n for weight, n in zip(weights, positions, strict=True))


def calibrate(model: ResNet, name: str, images: torch.Tensor, labels: torch.Tensor) -> None:
    """Leaves in the model what the importance reads."""
    model.zero_grad()
    if name == "Taylor":
        functional.cross_entropy(model(images), labels).backward()
    elif name == "Hessian":  # Its accumulate_grad keeps the last example alone, so we sum here.
        squares = {weight: torch.zeros_like(weight) for weight in model.parameters()}
        for image, label in zip(images.split(1), labels.split(1), strict=True):
            gradients = torch.autograd.grad(
                functional.cross_entropy(model(image), label), list(squares)
            )
            for total, gradient in zip(squares.values(), gradients, strict=True):
                total.add_(gradient**2)
        for weight, total in squares.items():
            weight.grad = total / len(images)
    elif name == "activation":
        with torch.no_grad(), IMPORTANCES[name]().compute_importance(model):
            model(images)


def prune(dense: ResNet, name: str, scope: str, ratio: float) -> tuple[ResNet, dict[str, Any]]:
    """A pruned copy, and the inputs that each of its weights has lost."""
    model, removed = copy.deepcopy(dense), {}
    for new, old in zip(model.parameters(), dense.parameters(), strict=True):
        new.grad = copy.deepcopy(old.grad)
    pruner = tp.pruner.BasePruner(
        model,
        torch.zeros(1, 28, 28),
        IMPORTANCES[name](),
        pruning_ratio=ratio,
        ignored_layers=[model.Dense_0],
        **SCOPES[scope],
    )
    names = {layer: name for name, layer in model.named_children()}
    for group in pruner.step(interactive=True):
        for dependency, channels in group:
            if dependency.handler in (tp.prune_conv_in_channels, tp.prune_linear_in_channels):
                removed[f"params/{names[dependency.target.module]}/kernel"] = list(channels)
        group.prune()
    return model, removed


def largest_within(dense: ResNet, name: str, scope: str, share: float) -> tuple[ResNet, Any]:
    """Bisects the pruning ratio for the most FLOPs that fit."""
    low, high = 0.0, 1.0
    for _ in range(8):
        ratio = (low + high) / 2
        fits = flops(prune(dense, name, scope, ratio)[0]) <= share * flops(dense)
        low, high = (low, ratio) if fits else (ratio, high)
    return prune(dense, name, scope, high)


@torch.no_grad()
def accuracy(model: ResNet, images: torch.Tensor, labels: torch.Tensor) -> float:
    logits = torch.cat([model(batch) for batch in images.split(BATCH)])
    return (logits.argmax(-1) == labels).float().mean().item()


@torch.no_grad()
def reestimate_statistics(model: ResNet, images: torch.Tensor) -> None:
    torch.optim.swa_utils.update_bn(images.split(BATCH), model)


def main(file: str, share: float) -> None:
    arrays = {name: torch.from_numpy(array) for name, array in np.load(file).items()}
    dense, records = ResNet(arrays).eval(), []
    images, test = arrays["images"], (arrays["test_images"], arrays["test_labels"])
    with torch.no_grad():
        torch.testing.assert_close(dense(images[:BATCH]), arrays["logits"], atol=1e-3, rtol=1e-3)
    for name in IMPORTANCES:
        calibrate(dense, name, images, arrays["labels"].long())
        for scope in SCOPES:
            model, removed = largest_within(dense, name, scope, share)
            record = {"importance": name, "scope": scope, "removed": removed}
            record |= {"flops": flops(model), "pruned": accuracy(model, *test)}
            reestimate_statistics(model, images)
            records.append(record | {"reestimated": accuracy(model, *test)})
    print(json.dumps(records))


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
