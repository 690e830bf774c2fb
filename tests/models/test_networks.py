import pytest
import torch
from torch import nn

from fastgman.models.networks import Networks, copy_of
from tests.support.common import small_spec


@pytest.mark.parametrize("label", [-1, 3])
def test_the_plain_modules_refuse_a_label_out_of_range(label):
    networks, labels = Networks(small_spec(conditional=True)), torch.tensor([0, label])
    with pytest.raises(RuntimeError, match="out of bounds"):
        networks.generator(torch.zeros(2, 8), labels)
    with pytest.raises(IndexError, match="out of range"):
        networks.discriminators[0](torch.zeros(2, 1, 16, 16), labels)


def test_a_module_with_a_to_of_its_own_is_copied():
    class Moves(nn.Linear):
        def to(self, device):
            self.plain = self.plain.to(device)

    module = Moves(1, 1)
    module.plain = torch.ones(1)
    copy = copy_of(module, torch.device("meta"), torch.float64)
    assert (copy.plain.is_meta, copy.weight.is_meta, copy.weight.dtype) == (True, True, torch.float64)
