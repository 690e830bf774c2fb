"""The pooled features of a pretrained timm model."""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..data.images import as_rgb
from ..errors import RunError, SettingError


class TimmFeatures(nn.Module):
    """uint8 [B, C, H, W] -> features [B, D], and no logits [B, 0]."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            import timm
        except ImportError as error:
            raise SettingError(f"metric='timm:{name}' needs timm; install fastgman's extra 'timm'") from error
        try:
            self.network = timm.create_model(name, pretrained=True, num_classes=0).eval()
        except Exception as error:  # timm, the hub's client and the readers of weights each have their own
            cause = str(error).strip().partition("\n")[0]
            raise RunError(
                f"the timm model {name!r} cannot be loaded ({cause}). Give a name from "
                "timm.list_pretrained(), or a downloaded model's folder as timm:local-dir:FOLDER"
            ) from error
        inputs = timm.data.resolve_model_data_config(self.network)
        self._size = inputs["input_size"][1:]
        for key in ("mean", "std"):
            self.register_buffer(key, 255 * torch.tensor(inputs[key]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # The whole image is resized, as for FID. A classifier's centre crop would hide faults at the borders.
        pixels = as_rgb(images.cpu()).to(images.device).float()
        pixels = interpolate(pixels, self._size, mode="bilinear", antialias=True)
        features = self.network((pixels - self.mean) / self.std).flatten(1)
        return features, features.new_empty(len(features), 0)
