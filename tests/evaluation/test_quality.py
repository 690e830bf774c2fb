import json
import math
import pickle
import shutil
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import fastgman
from fastgman import DataError, Evaluator, RunError, SettingError, evaluate, load_images
from fastgman.cli import main
from fastgman.data.labels import load_labels
from fastgman.evaluation import classifier
from fastgman.evaluation.distances import frechet_distance
from tests.support.common import assert_equal_states, noise_images, seeded, small_trainer, state_of


@pytest.fixture(scope="module")
def digits():
    return load_images(None), load_labels(None).indices, Evaluator(None, count=2000)


def test_real_blurred_and_one_class_digits_are_ranked_rightly(digits):
    images, labels, evaluator = digits
    blurred = torch.nn.functional.avg_pool2d(images[::3].float(), 5, 1, 2).round()
    real, blurred, ones = map(evaluator.score_images, (images[::3], blurred, images[labels == 1]))
    assert 5 * real["classifier_distance"] < blurred["classifier_distance"] < ones["classifier_distance"]
    assert real["classifier_score"] > blurred["classifier_score"] > 2 > ones["classifier_score"]
    assert (real["classes_covered"], ones["classes_covered"], real["classes"]) == (10, 1, 10)
    assert real["classifier_accuracy"] > 0.95
    assert min(real["precision"], ones["precision"]) > blurred["precision"]
    assert real["recall"] > 0.8 > 0.2 > ones["recall"]
    assert not {"fid", "inception_score"} & real.keys()


@pytest.fixture
def hasty(monkeypatch):
    """A classifier that takes one step."""
    monkeypatch.setattr(classifier, "_STEPS", 1)
    monkeypatch.setattr(classifier, "_LEAST_SKILL", -1000)


def test_memorisation_tells_copies_from_fresh_images_in_a_set_larger_than_count(digits, hasty):
    images, labels, _ = digits
    evaluator = Evaluator(images[::2], labels=labels[::2], count=100)
    copies = (images[::2] + 8 * torch.randn(images[::2].shape, generator=seeded())).clamp(0, 255).byte()[::7]
    assert evaluator.score_images(copies)["memorisation"] > 0.9
    assert evaluator.score_images(images[1::2])["memorisation"] < 0.03


def test_images_are_scored_in_the_channels_of_the_real_ones(hasty):
    grey = noise_images(20, seed=1)
    forms = [grey, grey.expand(-1, 3, -1, -1), torch.cat([grey, grey, grey, torch.full_like(grey, 255)], 1)]
    for channels in (1, 3, 4):
        first, *others = map(Evaluator(noise_images(20, channels), labels=[0, 1] * 10).score_images, forms)
        assert others == [first, first]


def test_real_count_sets_the_real_side_alone(hasty):
    real = noise_images(20)
    few, every = (Evaluator(real, labels=[0, 1] * 10, count=4, real_count=count) for count in (None, 20))
    assert few.score_images(real)["classifier_distance"] == pytest.approx(0, abs=1e-6)  # the same four
    assert every.score_images(real)["classifier_distance"] > 1e-4


def test_a_runs_plots_and_grids_are_never_scored_as_samples(tmp_path):
    run = tmp_path / "sweep" / "variant" / "seed-0"
    small_trainer(run).fit(1)
    (run / "checkpoint.safetensors").unlink()
    for path in (run, run / "samples", run / "samples.png", run.parent, run.parent.parent):
        with pytest.raises(RunError, match=r"there is no run|grids or plots|holds runs"):
            evaluate(path, noise_images(), labels=[0, 1] * 18 + [0])


def test_a_timm_model_gives_a_distance_in_its_own_features():
    timm = pytest.importorskip("timm")
    real, fake = load_images(None)[::1250], noise_images(4, 1, 32)
    before = torch.get_rng_state()
    scores = evaluate(fake, real, "timm:resnet18.a1_in1k")
    assert torch.equal(torch.get_rng_state(), before)
    assert list(scores) == ["timm_distance", "precision", "recall", "memorisation"]

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    options = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "interpolation": "bilinear"}
    prepare = timm.data.create_transform(**options)
    with torch.no_grad():
        features = [
            model(torch.stack([prepare(Image.fromarray(image[0].numpy()).convert("RGB")) for image in images]))
            for images in (real, fake)
        ]
    assert scores["timm_distance"] == pytest.approx(frechet_distance(*features), rel=0.02)  # Pillow rounds to bytes.
    with pytest.raises(RunError, match="'resnet17' cannot be loaded"):
        Evaluator(real, "timm:resnet17")
    with pytest.raises(SettingError, match="'timm:NAME'"):
        Evaluator(real, "timm:")


class Replaying(torch.nn.Module):
    """A generator that gives one fixed image for each class."""

    def __init__(self, images):
        super().__init__()
        self.images = torch.nn.Parameter(images / 127.5 - 1)

    def forward(self, latents, labels):
        return self.images[labels] + 0 * latents.sum()


def test_label_agreement_matches_classes_by_name_and_mirrored_copies_count(digits):
    images, labels, evaluator = digits

    def scores(names, shown, **settings):
        config = fastgman.Config(width=16, conditional=True, **settings)
        return evaluator.score(fastgman.Trainer(shown, config, labels=names, generator=Replaying(shown)).snapshot())

    shown = torch.stack([images[labels == digit][1] for digit in (3, 7)])
    assert scores([3, 7], shown)["label_agreement"] == 1
    assert scores([3, 8], shown)["label_agreement"] == pytest.approx(0.5, abs=0.05)
    with pytest.warns(UserWarning, match="no class alike"):
        assert "label_agreement" not in scores(["cat", "dog"], shown)
    assert [scores([3, 7], shown.flip(3), mirror=mirror)["memorisation"] for mirror in (False, True)] == [0, 1]


def test_a_set_sorted_by_class_is_sampled_at_random(digits):
    assert digits[2].score_images(digits[0])["classes_covered"] == 10


def test_large_images_are_scored_at_their_own_size(monkeypatch):
    monkeypatch.setattr(classifier, "_STEPS", 1)
    data = noise_images(20, 1, 128)
    run, evaluator = small_trainer(data=data, image_size=128).snapshot(), Evaluator(data, labels=[0, 1] * 10, count=4)
    with pytest.warns(UserWarning, match="as often as a guess"):
        assert evaluator.score(run) == pytest.approx(evaluator.score_images(run.sample(4, seed=0)), rel=1e-4)


def test_scores_stay_finite_on_tiny_and_collapsed_sets(digits):
    images, _, evaluator = digits
    for few in (images[:2], images[:1].expand(50, -1, -1, -1), torch.zeros_like(images[:5])):
        assert all(map(math.isfinite, evaluator.score_images(few).values()))
    with pytest.raises(DataError, match="at least two"):
        evaluator.score_images(images[:1])


def test_a_run_and_its_samples_saved_as_png_score_the_same_from_the_cached_classifier(
    digits, tmp_path, monkeypatch, capsys
):
    digits[2].score_images(digits[0][:2])
    monkeypatch.setattr(classifier, "_train", None)
    run, pictures = str(tmp_path / "run"), str(tmp_path / "pictures")
    small_trainer(run, data="demo").fit(20)
    assert main(["sample", run, "--count", "300", "--out", pictures]) == 0
    capsys.readouterr()
    assert main(["evaluate", run, "--count", "300"]) == 0
    assert json.loads(capsys.readouterr().out) == pytest.approx(evaluate(pictures, None, count=300), rel=1e-5)


def test_labels_come_from_every_labelled_source(tmp_path):
    images, labels = noise_images(4, 3, 32), [7, 2, 7, 3]
    np.savez(tmp_path / "set.npz", images=images, labels=np.array(labels)[:, None])
    (tmp_path / "idx").mkdir()
    (tmp_path / "idx" / "train-images-idx3-ubyte").write_bytes(b"")
    (tmp_path / "idx" / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2xBBI4B", 8, 1, 4, *labels))
    (tmp_path / "cifar").mkdir()
    (tmp_path / "cifar" / "data_batch_1").write_bytes(
        pickle.dumps({"data": images.flatten(1).numpy(), "labels": labels})
    )
    for name in ("test/z/0.png", "train/a/0.png", "train/z/0.png", "val/b/0.png"):
        (tmp_path / "tree" / name).parent.mkdir(parents=True)
        Image.new("L", (16, 16)).save(tmp_path / "tree" / name)
    for source in (*tmp_path.iterdir(), TensorDataset(images, torch.tensor(labels))):
        assert load_labels(source).indices.tolist() == [2, 0, 2, 1], source
    for name in ("train", "validation", "01000"):
        shutil.copytree(tmp_path / "tree" / "val" / "b", tmp_path / "splits" / name)
    for source in (
        tmp_path / "splits",
        images,
        TensorDataset(images),
        tmp_path / "tree" / "val",
    ):
        assert load_labels(source) is None
    with pytest.raises(DataError, match="need labels"):
        Evaluator(images, "classifier")
    with pytest.raises(DataError, match="4 images and 3 labels"):
        evaluate(images, images, labels=labels[:3])


def test_training_keeps_the_best_checkpoint_across_a_resume_and_is_not_disturbed(tmp_path):
    class Scripted:
        scale = 1

        def score(self, run):
            return {"distance": self.scale * {2: 5, 4: 1, 6: 3, 7: 2, 8: 4}[run.steps]}

        def identity(self, run):
            return str(self.scale)

    small_trainer(tmp_path).fit(4, evaluate_every=2, evaluator=Scripted())
    trainer = small_trainer(tmp_path).fit(7, evaluate_every=2, evaluator=Scripted())
    rows = [json.loads(line) for line in (tmp_path / "evaluations.jsonl").read_text().splitlines()]
    assert [(row["step"], row["distance"]) for row in rows] == [(2, 5), (4, 1), (6, 3), (7, 2)]
    assert rows[0]["seconds"] < rows[1]["seconds"] < rows[2]["seconds"]
    assert fastgman.load(tmp_path / "best.safetensors").steps == 4
    assert_equal_states(state_of(trainer), state_of(small_trainer().fit(7)))
    Scripted.scale = 0.01  # another measure, by which every run looks better
    trainer.fit(8, evaluate_every=2, evaluator=Scripted())
    assert fastgman.load(tmp_path / "best.safetensors").steps == 4


def test_train_evaluates_against_its_own_labelled_data(tmp_path):
    assert main(["train", "--out", str(tmp_path), "--width", "16", "--steps", "2", "--evaluate-every", "2"]) == 0
    fastgman.Trainer(None, fastgman.load(tmp_path).config, tmp_path, progress=False).fit(3, evaluate_every=3)
    rows = [json.loads(line) for line in (tmp_path / "evaluations.jsonl").read_text().splitlines()]
    assert [row["classes"] for row in rows] == [10, 10]


@pytest.fixture
def fidelity(monkeypatch):
    """torch-fidelity, with no way to download."""

    def offline(*args, **kwargs):
        raise OSError("no route")

    module = pytest.importorskip("torch_fidelity")
    monkeypatch.setattr(module.feature_extractor_inceptionv3, "load_state_dict_from_url", offline)
    return module


def test_inception_scores_equal_torch_fidelitys_own(fidelity, tmp_path, monkeypatch):
    """With random weights, so that the test downloads nothing."""
    kind = fidelity.feature_extractor_inceptionv3.FeatureExtractorInceptionV3
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *args, **kwargs: None)
        patch.setattr(kind, "load_state_dict", lambda self, state: None)
        network = kind("inception-v3-compat", ["2048"], "unread")
    for weight in network.parameters():
        if weight.dim() > 1:
            torch.nn.init.kaiming_normal_(weight, generator=seeded())
    torch.save(network.state_dict(), weights := tmp_path / "weights.pth")

    class Images(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index].expand(3, -1, -1)

    real, fake = noise_images(6), noise_images(6, seed=1) // 3
    ours = evaluate(fake, real, "inception", inception_weights=weights)
    theirs = fidelity.calculate_metrics(
        input1=Images(fake), input2=Images(real), fid=True, isc=True, kid=True, isc_splits=6, kid_subset_size=6,
        feature_extractor_weights_path=weights, cuda=False, verbose=False, cache=False, save_cpu_ram=True,
    )  # fmt: skip
    names = {
        "fid": "frechet_inception_distance",
        "inception_score": "inception_score_mean",
        "kid": "kernel_inception_distance_mean",
    }
    assert {name: ours[name] for name in names} == pytest.approx(
        {name: theirs[names[name]] for name in names}, rel=1e-3
    )


def test_inception_weights_that_cannot_be_had_get_a_clear_message(fidelity, tmp_path):
    with pytest.raises(RunError, match=r"cannot be downloaded \(no route\)\. Fetch https.*--inception-weights"):
        evaluate(noise_images(), noise_images())
    (tmp_path / "code.pth").write_bytes(pickle.dumps(print, 2))
    with pytest.raises(RunError, match=r"code\.pth cannot be read"):
        evaluate(noise_images(), noise_images(), inception_weights=tmp_path / "code.pth")
