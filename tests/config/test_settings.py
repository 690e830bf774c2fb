import dataclasses
import pickle

import numpy as np
import pytest
import torch

from fastgman import Config, SettingError
from fastgman.config.presets import PRESETS
from fastgman.models.spec import RunSpec


def test_a_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().lam = 1


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("discriminators", 0, "an integer ≥ 1"),
        ("discriminators", True, "an integer ≥ 1"),
        ("batch_size", 2.5, "an integer ≥ 1"),
        ("image_size", 28, "a multiple of 8 from 16 to 512"),
        ("image_size", (64, 520), "the height and the width"),
        ("augment", "color", "'translation', 'cutout', 'colour'"),
        ("min_width", 0, "an integer ≥ 4"),
        ("lam_init", 0, "> 0"),
        ("schedule", [(0, 1)], "a mapping"),
        ("width", 24, "a multiple of 16"),
        ("diverse", "no", "True, False"),
        ("dropout", 1, "< 1"),
        ("dropout", (0.1, 0.2, 0.3), "two values"),
        ("objective", "wgan", "'minimax', 'nonsaturating'"),
        ("aggregate", "mean", "'arithmetic', 'geometric', 'harmonic', 'max'"),
        ("epsilon", 0.5, "< 0.5"),
        ("lam", "auto", "'learned'"),
        ("lam", float("inf"), "a finite number"),
        ("lam", 1e300, "float32"),
        ("lr", 0, "> 0"),
        ("lr", float("nan"), "> 0"),
        ("betas", 0.9, "two values"),
        ("ema", 0, "None"),
        ("precision", "fp16", "'auto', 'bf16', 'fp32'"),
        ("seed", -1, "from 0"),
    ],
)
def test_a_bad_setting_is_refused_by_name_with_what_is_allowed(name, value, allowed):
    with pytest.raises(SettingError, match=f"^{name} must be") as refusal:
        Config(**{name: value})
    assert allowed in str(refusal.value)


@pytest.mark.parametrize(
    ("objective", "aggregate", "reason"),
    [
        ("wasserstein", "geometric", "one sign"),
        ("hinge", "harmonic", "one sign"),
        ("minimax", "hypervolume", "positive losses.*'nonsaturating' or 'least-squares'"),
        ("hinge", "f-boost", "log-loss"),
        ("least-squares", "p-boost", "log-loss"),
    ],
)
def test_a_combination_with_no_meaning_is_refused_with_the_reason(objective, aggregate, reason):
    with pytest.raises(SettingError, match=f"{aggregate}.*{reason}"):
        Config(objective=objective, aggregate=aggregate)


def test_unknown_names_are_refused_with_a_guess():
    with pytest.raises(SettingError, match="did you mean 'discriminators'"):
        Config(discriminator=3)
    with pytest.raises(SettingError, match=r"did you mean 'gman-star'.*paper"):
        Config.preset("gmanstar")


def test_numpy_numbers_and_lists_make_the_same_config():
    config = Config(width=np.int64(32), lr=np.float64(0.5), betas=[0, 0.9], lam=1)
    assert {config} == {Config(width=32, lr=0.5, betas=(0.0, 0.9), lam=1.0)}
    assert type(config.width) is int
    assert pickle.loads(pickle.dumps(config)) == config


def test_numpy_flags_vectors_tensors_and_sets_make_the_same_config():
    points = np.array([[0, 0.5], [1e4, 0]], np.float32)
    given = {"mirror": np.True_, "image_size": np.array([32, 48]), "lr": torch.tensor(0.5), "augment": {"cutout"}}
    config = Config(**given, objective=np.str_("hinge"), schedule={"lr": points, "lam": torch.from_numpy(points)})
    schedule = dict.fromkeys(("lr", "lam"), ((0, 0.5), (10_000, 0)))
    wanted = Config(mirror=True, image_size=(32, 48), lr=0.5, augment="cutout", objective="hinge", schedule=schedule)
    assert repr(config) == repr(wanted)


def test_presets_stack_from_left_to_right_under_keywords():
    config = Config.preset("paper", "gman-1", "gman-0", "mod-gan", lr=0.1)
    assert (config.lam, config.discriminators, config.objective) == (0, 1, "nonsaturating")
    assert (config.lr, config.betas) == (0.1, (0.5, 0.999))
    assert not Config.preset("gman-max").learns_lam


def test_the_paper_preset_does_not_lean_on_the_defaults():
    left_open = {setting.name for setting in dataclasses.fields(Config)} - PRESETS["paper"].keys()
    assert left_open == {"image_size", "conditional", "precision", "seed"}


def test_the_papers_shapes_and_rates():
    paper = RunSpec(Config.preset("paper"), (1, 32, 32))
    widths = [[layer.lo_res_channels for layer in paper.discriminator_layers(i)] for i in range(5)]
    assert widths == [[32, 64, 128], [32, 64], [16, 32, 64], [8, 16, 32], [32, 64, 128]]
    assert paper.generator_layers == ((64, 128, (4, 4)), (32, 64, (8, 8)), (1, 32, (16, 16)))
    assert paper.dropout_rates == pytest.approx([0.3, 0.4, 0.5, 0.6, 0.7], abs=1 / 512)


def test_halved_widths_round_up_and_stop_at_four():
    layers = RunSpec(Config(width=80), (3, 256, 256)).discriminator_layers(0)
    assert [layer.lo_res_channels for layer in layers] == [4, 5, 10, 20, 40, 80]
    assert RunSpec(Config(width=80, diverse=True), (3, 32, 32)).discriminator_layers(3)[0].lo_res_channels == 5
    assert RunSpec(Config(width=144, diverse=True), (3, 64, 64)).discriminator_layers(3)[0].lo_res_channels == 5


def test_min_width_stops_the_halving_and_never_widens_the_smallest_map():
    def widths(**settings):
        return [layer.lo_res_channels for layer in RunSpec(Config(**settings), (3, 128, 128)).generator_layers]

    assert widths(width=128, min_width=24) == [128, 64, 32, 24, 24]
    assert widths(width=16, min_width=32) == [16] * 5


@pytest.mark.parametrize(
    ("size", "first"),
    [((48, 48), (6, 6)), ((96, 96), (6, 6)), ((64, 128), (4, 8)), ((40, 16), (10, 4)), ((504, 512), (63, 64))],
)
def test_the_first_map_is_as_small_as_halving_allows(size, first):
    assert RunSpec(Config(), (3, *size)).generator_layers[0].lo_res_size == first


def test_augmentations_are_a_set():
    assert Config(augment="cutout") == Config(augment=["cutout", "cutout"])
    assert Config(augment=("colour", "translation")) == Config(augment=("translation", "colour"))
    assert Config(augment=None) == Config()


def test_what_auto_means():
    def penalty(discriminators=None, **settings):
        return RunSpec(Config(**settings), (1, 32, 32), discriminators=discriminators).config.penalty

    def critic_lr(config):
        return RunSpec(config, (1, 32, 32)).discriminator_adam.lr

    own = torch.nn.ModuleList([torch.nn.Identity()])
    assert [penalty(), penalty(objective="hinge"), penalty(own), penalty(own, penalty="r1")] == ["r1", None, None, "r1"]
    assert [critic_lr(Config(lr=0.75, discriminator_lr=rate)) for rate in ("auto", None, 0.5)] == [0.25, 0.75, 0.5]
    assert [critic_lr(Config.preset(name)) for name in ("paper", "wgan", "wgan-gp")] == [2e-4, 5e-5, 1e-4]
