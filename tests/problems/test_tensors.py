"""Tensors keep their layouts, and are found in any container."""

from collections import UserDict, namedtuple

import pytest
import torch

from evolve.tensors import trees
from evolve.tensors.spec import TensorSpec
from evolve.tensors.strides import Slot, laid_out_like

pytestmark = pytest.mark.quick

X = torch.arange(24.0).view(4, 6)


@pytest.mark.parametrize("view", [X, X.t(), X[:, 3::2], X[:1].expand(5, 6), X[:0], X[1, 1]])
def test_a_spec_allocates_a_tensor_of_its_layout(view):
    spec = TensorSpec.of(view)
    tensor = spec.allocate(view.device)
    assert TensorSpec.of(tensor, by_address=True) == Slot.like(view, spec.misalignment).spec == spec
    assert tensor.isnan().all()


def test_a_wider_copy_keeps_its_offset_in_elements():
    view = X[:, 3::2]
    copy = laid_out_like(view, view.double())
    assert (copy.stride(), copy.storage_offset(), copy.tolist()) == (view.stride(), 3, view.tolist())


def test_a_path_does_not_depend_on_the_class_of_a_container():
    class Items(list):
        pass

    tree = namedtuple("Pair", "a b")(UserDict(z=X, a=None), Items([X.max(0), torch.Size([2])]))
    assert list(trees.leaves(tree, "")) == ["[0]['z']", "[1][0][0]", "[1][0][1]", "[1][1][0]"]
    assert len(trees.tensor_list(tree)) == 3
