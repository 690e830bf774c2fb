"""Networks as people write them, at a size that tests can afford: latents of 8 numbers, and images [3, 16, 16]."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

LATENT, CLASSES = 8, 3


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def generator_with(*middle, last=None):
    """The middle layers map [B, 4, 8, 8] to the same."""
    last = last or nn.ConvTranspose2d(4, 3, 4, 2, 1)
    return nn.Sequential(nn.Linear(LATENT, 256), nn.Unflatten(1, (4, 8, 8)), *middle, last, nn.Tanh())


def discriminator_with(*middle, first=None):
    first = first or nn.Conv2d(3, 4, 4, 2, 1)
    return nn.Sequential(first, nn.LeakyReLU(0.2), *middle, nn.Flatten(), nn.Linear(256, 1))


def conv():
    return nn.Conv2d(4, 4, 3, padding=1)


class DCGANGenerator(nn.Module):
    """Takes latents [B, Z, 1, 1]."""

    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.ConvTranspose2d(LATENT, 8, 4, bias=False),
            nn.BatchNorm2d(8),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(8, 4, 4, 2, 1, bias=False),
            nn.BatchNorm2d(4),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(4, 3, 4, 2, 1, bias=False),
            nn.Tanh(),
        )

    def forward(self, noise):
        return self.main(noise)


def dcgan_discriminator():
    """Gives logits [B, 1, 1, 1]."""
    return nn.Sequential(
        nn.Conv2d(3, 4, 4, 2, 1, bias=False),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(4, 8, 4, 2, 1, bias=False),
        nn.BatchNorm2d(8),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Conv2d(8, 1, 4, bias=False),
    )


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.body = nn.Sequential(norm(conv()), nn.ReLU(), norm(conv()))
        self.shortcut = norm(nn.Conv2d(4, 4, 1))

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class FrozenParameterNorm(nn.Module):
    """A spectral norm whose u is a frozen Parameter, replaced through .data, and which sets its layer's weight."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.raw = layer, nn.Parameter(layer.weight.data)
        self.u = nn.Parameter(F.normalize(torch.randn(len(self.raw)), dim=0), requires_grad=False)
        del layer.weight

    def forward(self, x):
        matrix = self.raw.view(len(self.raw), -1)
        v = F.normalize(matrix.data.t() @ self.u.data, dim=0)
        self.u.data = F.normalize(matrix.data @ v, dim=0)
        self.layer.weight = self.raw / (self.u.data * (matrix @ v)).sum()
        return self.layer.forward(x)


class ReboundBufferNorm(nn.Module):
    """A spectral norm that assigns a new tensor to its buffer in each call."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.register_buffer("u", torch.randn(1, len(layer.weight)))

    def forward(self, x):
        matrix = self.layer.weight.flatten(1)
        with torch.no_grad():
            v = F.normalize(self.u @ matrix)
            self.u = F.normalize(v @ matrix.t())
        weight = self.layer.weight / (self.u @ matrix @ v.t())
        return F.conv2d(x, weight, self.layer.bias, self.layer.stride, self.layer.padding)


class MaxNorm(nn.Conv2d):
    """Replaces the data of a weight that trains."""

    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        return super().forward(x)


class SelfAttention(nn.Module):
    """Its views need the usual memory layout, which the strides of a 1×1 convolution leave open."""

    def __init__(self):
        super().__init__()
        self.projections = nn.Conv2d(4, 12, 1)
        self.gamma = nn.Parameter(torch.full((1,), 0.5))

    def forward(self, x):
        query, key, value = self.projections(x).view(x.size(0), -1).view(-1, 3, 4, 64).unbind(1)
        weights = torch.bmm(query.transpose(1, 2), key).softmax(-1)
        return x + self.gamma * torch.bmm(value, weights.transpose(1, 2)).view_as(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(0.1 * torch.randn(4, 64).t())  # not contiguous
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.layer(x.flatten(2).transpose(1, 2) + self.positions).transpose(1, 2).unflatten(2, (8, 8))


class NoiseInjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.strength = nn.Parameter(torch.full((1, 4, 1, 1), 0.1))

    def forward(self, x):
        return x + self.strength * torch.randn_like(x[:, :1])


class Blur(nn.Module):
    def __init__(self, kernel, persistent=True):
        super().__init__()
        self.register_buffer("kernel", kernel, persistent=persistent)

    def forward(self, x):
        return F.conv2d(x, self.kernel, padding=1, groups=4)


def blurs():
    """Two layers with one buffer, which is expanded, and one whose buffer is transposed and not persistent."""
    box = torch.full((3, 3), 1 / 9).expand(4, 1, 3, 3)
    return Blur(box), conv(), Blur(box), Blur(torch.rand(4, 1, 3, 3).transpose(2, 3) / 4, persistent=False)


def minibatch_deviation(x):
    return x + (x.var(0, unbiased=False) + 1e-4).sqrt().mean()


class Modulated(nn.Module):
    """StyleGAN2's convolution, with a group for each sample. It maps [B, 4, 8, 8] to the same, by way of 16×16."""

    def __init__(self):
        super().__init__()
        self.style = nn.Linear(4, 4)
        self.up, self.down = (nn.Parameter(0.2 * torch.randn(4, 5, 3, 3)) for _ in range(2))

    def forward(self, x):
        batch = x.shape[0]
        styles = 1 + self.style(x.mean((2, 3)))[:, :, None, None, None]
        up, down = ((weight * styles).flatten(0, 1) for weight in (self.up, self.down))
        x = F.conv_transpose2d(x.reshape(1, -1, 8, 8), up, None, 2, 1, output_padding=1, groups=batch)
        return F.conv2d(x.tanh(), down, styles.flatten(), 2, 1, groups=batch).reshape(batch, 4, 8, 8)


def deviation_in_groups(x):
    """As in StyleGAN2, the batch must be a multiple of 4."""
    return x + (x.unflatten(0, (4, -1)).var(0) + 1e-4).sqrt().repeat(4, 1, 1, 1)


class KeepsItsNormFrozen(nn.Sequential):
    def train(self, mode=True):
        """Like many overrides, it returns nothing."""
        super().train(mode)
        self[2].eval()


def frozen_and_tied():
    frozen, first, second = conv().requires_grad_(False), conv(), conv()
    second.weight = first.weight
    return frozen, nn.BatchNorm2d(4).eval(), first, nn.ELU(), second, first


def sharing_a_trunk():
    trunk = nn.Conv2d(3, 4, 4, 2, 1)
    return [discriminator_with(*frozen_and_tied(), first=trunk), discriminator_with(SelfAttention(), first=trunk)]


def compiled_parts():
    """A wrapped module, one that is compiled in place, and a function."""
    in_place = nn.Sequential(conv(), nn.SiLU())
    in_place.compile(backend="aot_eager")
    wrapped = torch.compile(nn.Sequential(conv(), nn.SiLU()), backend="aot_eager")
    return wrapped, in_place, Apply(torch.compile(minibatch_deviation, backend="aot_eager"))


class Checkpointed(nn.Module):
    def __init__(self, *layers, reentrant=False):
        super().__init__()
        self.body, self.reentrant = nn.Sequential(*layers), reentrant

    def forward(self, x):
        return checkpoint(self.body, x, use_reentrant=self.reentrant)


class EqualisedRate(nn.Module):
    def forward(self, weight):
        return weight * weight[0].numel() ** -0.5


class Parametrised(nn.Module):
    def __init__(self):
        super().__init__()
        self.equalised = parametrize.register_parametrization(conv(), "weight", EqualisedRate())
        self.normalised = parametrizations.weight_norm(conv())

    def forward(self, x):
        with parametrize.cached():
            return self.normalised(self.equalised(self.equalised(x).tanh()))


class LateBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", None)

    def forward(self, x):
        if self.offset is None:
            self.offset = 0.1 * torch.randn(x.shape[1:], device=x.device)
        return x + self.offset


class ConditionalGenerator(nn.Module):
    """Joins an embedding of the label to latents [B, Z, 1, 1], and has conditional batch norm."""

    def __init__(self, classes=CLASSES):
        super().__init__()
        self.embedding, self.gains = nn.Embedding(classes, 4), nn.Embedding(classes, 4)
        self.first = nn.Sequential(nn.ConvTranspose2d(LATENT + 4, 4, 8, bias=False), nn.BatchNorm2d(4, affine=False))
        self.last = nn.Sequential(nn.ReLU(), nn.ConvTranspose2d(4, 3, 4, 2, 1), nn.Tanh())

    def forward(self, noise, labels):
        x = self.first(torch.cat([noise, self.embedding(labels)[:, :, None, None]], 1))
        return self.last(x * self.gains(labels)[:, :, None, None])


class ProjectionDiscriminator(nn.Module):
    def __init__(self, classes=CLASSES):
        super().__init__()
        self.body, self.head = discriminator_with()[:-1], nn.Linear(256, 1)
        self.embedding = parametrizations.spectral_norm(nn.Embedding(classes, 256))

    def forward(self, images, labels):
        features = self.body(images)
        return self.head(features) + (self.embedding(labels) * features).sum(1, keepdim=True)


def for_rectangles():
    """For images [3, 16, 24]."""
    generator = nn.Sequential(nn.ConvTranspose2d(LATENT, 4, (8, 12)), *generator_with(nn.ReLU())[2:])
    return generator, [nn.Sequential(*discriminator_with(conv())[:-1], nn.Linear(384, 1))]


def of_layers(layers):
    """A generator and a discriminator that both have these layers in the middle."""
    return lambda: (generator_with(*layers()), [discriminator_with(*layers())])


# Each entry builds a generator and a list of discriminators.
ZOO = {
    "DCGAN": lambda: (DCGANGenerator(), [dcgan_discriminator(), dcgan_discriminator()]),
    "spectral norm as a hook": of_layers(lambda: [Residual(nn.utils.spectral_norm)]),
    "spectral norm as a parametrization": of_layers(lambda: [Residual(parametrizations.spectral_norm)]),
    "hand-written norms": of_layers(
        lambda: [FrozenParameterNorm(conv()), nn.ReLU(), ReboundBufferNorm(conv()), MaxNorm(4, 4, 1)]
    ),
    "upsampling and pixel shuffle": lambda: (
        generator_with(
            nn.Upsample(scale_factor=2),
            nn.Conv2d(4, 4, 3, 2, 1, bias=False),  # the norm would leave a bias nothing but rounding for a gradient
            nn.InstanceNorm2d(4, affine=True),
            nn.PReLU(),
            last=nn.Sequential(nn.Conv2d(4, 12, 3, padding=1), nn.PixelShuffle(2)),
        ),
        [discriminator_with(nn.GroupNorm(2, 4), first=nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 4, 1)))],
    ),
    "attention": of_layers(lambda: [SelfAttention(), Transformer()]),
    "noise and blur": of_layers(lambda: [NoiseInjection(), *blurs(), nn.Dropout2d(0.2)]),
    "frozen, tied and shared weights": lambda: (generator_with(*frozen_and_tied()), sharing_a_trunk()),
    "compiled parts": lambda: (generator_with(*compiled_parts()[:2]), [discriminator_with(*compiled_parts())]),
    "activation checkpointing": of_layers(lambda: [Checkpointed(conv(), nn.GroupNorm(2, 4), nn.GELU(), conv())]),
    "parametrizations": of_layers(lambda: [Parametrised()]),
    "lazy layers": of_layers(lambda: [nn.LazyConv2d(4, 3, padding=1, bias=False), nn.LazyBatchNorm2d(), LateBuffer()]),
    "DataParallel": lambda: (nn.DataParallel(DCGANGenerator()), [discriminator_with(nn.DataParallel(conv()))]),
    "channels-last and float64": lambda: (
        generator_with(conv()).to(memory_format=torch.channels_last),
        [dcgan_discriminator().double()],
    ),
    "float64 outputs": lambda: (
        nn.Sequential(generator_with(), Apply(torch.Tensor.double)),
        [nn.Sequential(discriminator_with(), Apply(torch.Tensor.double))],
    ),
    "modulated convolutions": lambda: (generator_with(Modulated()), [discriminator_with(Apply(deviation_in_groups))]),
    "an overridden train()": lambda: (
        KeepsItsNormFrozen(*generator_with(nn.BatchNorm2d(4))),
        [KeepsItsNormFrozen(*discriminator_with(nn.BatchNorm2d(4)))],
    ),
    "conditional": lambda: (ConditionalGenerator(), [ProjectionDiscriminator(), ProjectionDiscriminator()]),
    "rectangles": for_rectangles,
    "TorchScript": lambda: (
        generator_with(conv()),
        [torch.jit.script(dcgan_discriminator()), discriminator_with(torch.jit.script(NoiseInjection()))],
    ),
}
