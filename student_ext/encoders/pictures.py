"""The encoder of pictures."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from student_ext.data import InputError
from student_ext.data.errors import is_out_of_memory

from .hub import loading

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_ENCODER = "vit_small_patch14_dinov2.lvd142m"
_SIZE = 224  # the largest default
_SMALL_SIZE, _SMALL_PICTURES = 112, 160
_MOST_CROPPED, _MOST_SQUEEZED = 1.6, 2  # aspect ratios


class ImageEncoder(nn.Module):
    """A timm model without its classifier, which maps `transform`ed pictures to [B, dim].

    `name` is a timm model, a hub repository or a folder. `size` defaults to the model's own, or to
    a smaller one that is enough for pictures whose shorter side is about `typical_side`.
    """

    def __init__(
        self, name: str = IMAGE_ENCODER, size: int | None = None, typical_side: float | None = None
    ) -> None:
        import timm

        super().__init__()
        if Path(name).is_dir():
            source = f"local-dir:{name}"
        else:
            source = f"hf-hub:{name}" if "/" in name and ":" not in name else name
        if ":" not in source and not timm.is_model(source):
            raise InputError(f"the encoder {name!r} is no folder, and timm has no such model")
        with loading(name):
            model = timm.create_model(source, pretrained=True, num_classes=0)
        config: Any = model.pretrained_cfg
        channels, _, own = config["input_size"]
        if size is None and typical_side is not None:
            # DINOv2 was trained on small crops too, and there it is four times as quick.
            small = "dinov2" in config["architecture"] and typical_side <= _SMALL_PICTURES
            size = min(own, _SMALL_SIZE if small else _SIZE)
        self.name, self.size = name, size or own
        self.shape = (channels, self.size, self.size)
        fixed = config.get("fixed_input_size")
        self._sizing: dict[str, Any] = {"img_size": self.size} if fixed else {}
        try:
            with torch.random.fork_rng([]), torch.no_grad():
                if self._sizing and self.size != own:
                    model = timm.create_model(source, True, num_classes=0, **self._sizing)
                self.dim = model.eval()(torch.zeros(1, *self.shape)).shape[1]
        except (RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{name} cannot take pictures of {self.size} px: {error}") from error
        self.model = model.requires_grad_(False)
        # input_size, interpolation, mean, std, crop_pct and crop_mode
        self.preprocessing = timm.data.resolve_data_config({"input_size": self.shape}, config)
        self._transform = timm.data.create_transform(**self.preprocessing)
        self.eval()

    def transform(self, picture: Image) -> Tensor:
        """Resize, crop and normalise a picture, as was done when the model was evaluated."""
        return self._transform(picture.convert("L" if self.shape[0] == 1 else "RGB"))

    def forward(self, pictures: Tensor) -> Tensor:
        return self.model(pictures)

    def pieces(self, picture: Image) -> list[tuple[Image, float]]:
        """Cut a wide or tall picture into squares that cover it, each with its share of it.

        A picture of which the central crop shows the most part stays as it is.
        """
        width, height = picture.size
        aspect = max(width, height) / min(width, height)
        if aspect <= _MOST_CROPPED:
            return [(picture, 1)]
        count = math.ceil(aspect / _MOST_SQUEEZED)
        boxes = [
            (width * n / count, 0, width * (n + 1) / count, height)
            if width > height
            else (0, height * n / count, width, height * (n + 1) / count)
            for n in range(count)
        ]
        return [(picture.resize(self.shape[1:], box=box), 1 / count) for box in boxes]

    def settings(self) -> list[Any]:
        """Return what decides an embedding, apart from the layers and their weights."""
        return [self.preprocessing]

    def save(self, folder: str | Path) -> None:
        """Write the current weights and the preprocessing, for `load_encoder`."""
        from timm.models import save_for_hf

        config = {"pretrained_cfg": self.preprocessing}
        save_for_hf(self.model, str(folder), config, self._sizing, safe_serialization=True)
