"""The models."""

import itertools

import torch
from torch import nn

from flwr_kldselect.sim.data import load_data
from flwr_kldselect.sim.experiment import Experiment


def build_model(experiment: Experiment) -> nn.Module:
    """Return the experiment's model on its device, initialised from its seed."""
    data = load_data(experiment)
    torch.backends.cudnn.deterministic = True  # so that a seed repeats on a GPU too
    height, width, channels = data.images.shape[1:]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(experiment.seed)
        if experiment.model == "resnet18":
            model = _resnet18(channels, data.num_classes)
        elif experiment.model == "cnn":
            model = _cnn(height, width, channels, data.num_classes)
        elif experiment.model == "cnn4":
            model = _cnn4(height, width, channels, data.num_classes)
        else:
            model = nn.Sequential(*_head(height * width * channels, data.num_classes))
    # The images are stored channels-last, and convolutions on a CPU are faster so.
    return model.to("cuda" if uses_cuda(experiment) else "cpu", memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def uses_cuda(experiment: Experiment) -> bool:
    """Tell whether the experiment runs on a GPU. Refuse it if it needs one and has none."""
    has_cuda = experiment.device != "cpu" and torch.cuda.is_available()
    if experiment.device == "cuda" and not has_cuda:
        raise ValueError("device is 'cuda', but PyTorch finds no CUDA device")
    return has_cuda


def _head(features: int, num_classes: int) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(features, 120), nn.ReLU(), nn.Linear(120, num_classes)]


def _cnn(height: int, width: int, channels: int, num_classes: int) -> nn.Module:
    _check_size("cnn", height, width, 16)
    rows, columns = (((side - 4) // 2 - 4) // 2 for side in (height, width))
    # Pooling before the ReLU gives the same result on a quarter of the values.
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU()),
        *_head(32 * rows * columns, num_classes),
    )


def _cnn4(height: int, width: int, channels: int, num_classes: int) -> nn.Module:
    _check_size("cnn4", height, width, 8)
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise((channels, 32, 64, 96, 128)):
        pooling = [nn.MaxPool2d(2)] if outputs < 128 else []
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, *pooling, nn.GroupNorm(8, outputs), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, num_classes)
    )


def _check_size(name: str, height: int, width: int, least: int) -> None:
    if min(height, width) < least:
        raise ValueError(
            f"the {name} needs images of {least} pixels a side, and these are "
            f"{height} x {width}. Set model = 'mlp', or image-size"
        )


def _resnet18(channels: int, num_classes: int) -> nn.Module:
    from torchvision.models import resnet18

    # BatchNorm's running statistics do not average well over skewed clients.
    model: nn.Module = resnet18(
        num_classes=num_classes, norm_layer=lambda size: nn.GroupNorm(2, size)
    )
    if channels != 3:
        model.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    return model
