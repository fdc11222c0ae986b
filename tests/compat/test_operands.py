"""Callers' arrays, as the operations see them."""

import numpy as np
import pytest

from rsdist.engine import operands


@pytest.mark.torch
def test_a_tensor_may_come_to_require_a_gradient_while_its_work_is_queued():
    import torch

    leaf = operands.wrap(tensor := torch.arange(6.0)[::2].detach())
    tensor.requires_grad_()
    assert leaf.read("cpu").tolist() == [0, 2, 4]
    assert leaf.write(np.ones(3, np.float32)).tolist() == [1, 1, 1]
