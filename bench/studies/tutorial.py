"""A DCGAN as tutorials train it (Radford, Metz and Chintala, 2016), with one layer fewer for 32×32 images."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

BATCH, _LATENT_DIM = 128, 100


class TutorialDcgan:
    """Batch norm in both networks, Adam(2e-4, 0.5, 0.999), alternating updates, eager float32, and no averaging."""

    def __init__(self, images: Tensor, device: torch.device, seed: int = 0) -> None:
        def up(lo_res: int, hi_res: int, *geometry: int) -> list[nn.Module]:
            return [nn.ConvTranspose2d(lo_res, hi_res, 4, *geometry, bias=False), nn.BatchNorm2d(hi_res), nn.ReLU(True)]

        def down(hi_res: int, lo_res: int) -> list[nn.Module]:
            return [nn.Conv2d(hi_res, lo_res, 4, 2, 1, bias=False), nn.BatchNorm2d(lo_res), nn.LeakyReLU(0.2, True)]

        torch.manual_seed(seed)
        self._images, channels = images.to(device), images.shape[1]
        to_pixels = nn.ConvTranspose2d(64, channels, 4, 2, 1, bias=False), nn.Tanh()
        self._generator = nn.Sequential(*up(_LATENT_DIM, 256), *up(256, 128, 2, 1), *up(128, 64, 2, 1), *to_pixels)
        to_logit = nn.Conv2d(256, 1, 4, bias=False), nn.Flatten(0)
        self._critic = nn.Sequential(*down(channels, 64)[::2], *down(64, 128), *down(128, 256), *to_logit)
        networks = [network.to(device) for network in (self._generator, self._critic)]
        for layer in (layer for network in networks for layer in network if hasattr(layer, "weight")):
            nn.init.normal_(layer.weight, float(isinstance(layer, nn.BatchNorm2d)), 0.02)
        self._generator_adam, self._critic_adam = (
            torch.optim.Adam(n.parameters(), 2e-4, (0.5, 0.999)) for n in networks
        )

    def step(self) -> None:
        real, fake = self._images[torch.randint(len(self._images), (BATCH,))] / 127.5 - 1, self._fakes()
        self._critic_adam.zero_grad()
        (self._loss(real, 1) + self._loss(fake.detach(), 0)).backward()
        self._critic_adam.step()
        self._generator_adam.zero_grad()
        self._loss(fake, 1).backward()
        self._generator_adam.step()

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        """uint8 images, on each batch's own statistics."""
        fakes = torch.cat([self._fakes() for _ in range(-(-count // BATCH))])[:count]
        return fakes.add(1).mul(127.5).round().byte().cpu()

    def _fakes(self) -> Tensor:
        return self._generator(torch.randn(BATCH, _LATENT_DIM, 1, 1, device=self._images.device))

    def _loss(self, images: Tensor, label: float) -> Tensor:
        logits = self._critic(images)
        return binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))
