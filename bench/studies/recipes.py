"""Recipes that the studies share, spelled out so that a change of the defaults does not move them."""

from fastgman import Config

# Where the search for the defaults starts.
TRIAL = Config.preset(
    "paper",
    batch_size=20,
    diverse=False,
    dropout=None,
    slope=0.2,
    init="he",
    lr=1e-3,
    betas=(0.0, 0.99),
    ema=0.05,
)


def paper(variant: str, discriminators: int, images: int | None = 100, **settings: object) -> Config:
    """With `images` real images a step in all, or with None the authors' 100 for each discriminator."""
    config = Config.preset("paper", variant, discriminators=discriminators, **settings)
    batch_size = images // config.batches if images else config.batch_size
    return Config.preset("paper", variant, discriminators=discriminators, batch_size=batch_size, **settings)
