"""The other libraries' private names that `hf` relies on."""

from importlib.util import find_spec

import pytest
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

from ringattn_nn.hf import upstream


def is_name(value):
    return isinstance(value, (upstream.Name, upstream.Attribute))


NAMES = {
    ".".join(reversed(name)): name
    for name in tree_leaves([value for label, value in vars(upstream).items() if label.isupper()], is_name)
    if is_name(name)
}
OF_INDEXERS = [upstream.SELECTION_MASK, *upstream.INDEXED_ATTENTION]
OF_INDEXERS += [name for name in upstream.MODEL_FUNCTIONS if name.path.endswith(upstream.INDEX_KEY_FUNCTIONS)]


@pytest.mark.parametrize("label", NAMES)
def test_each_name_exists(label):
    pytest.importorskip(label.partition(":")[0].partition(".")[0])
    if NAMES[label] in OF_INDEXERS and not find_spec("transformers.models.qwen4"):
        pytest.skip("this transformers has no indexed attention that we take")
    if ".kimi_linear." in label and not find_spec("transformers.models.kimi_linear"):
        pytest.skip("this transformers has no Kimi Linear")
    assert label.endswith(NAMES[label].checked())


def test_a_name_that_is_gone_is_an_error_with_the_librarys_version():
    with pytest.raises(ImportError, match=f"_gone, which transformers {transformers.__version__} does not have"):
        upstream.Name("transformers:PreTrainedModel._gone").checked()
    with pytest.raises(ImportError, match=f"_gone, which transformers {transformers.__version__} does not have"):
        upstream.Attribute("_gone", "transformers:PreTrainedModel.__init__").checked()


def test_a_name_is_found_though_its_setter_was_patched(monkeypatch):
    monkeypatch.setattr(nn.Module, "__init__", lambda self: None)
    assert upstream.checked_attribute.__wrapped__(*upstream.CHILDREN) == "_modules"


def test_every_kind_of_hook_is_found():
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(print)
    module.register_full_backward_pre_hook(print)
    module.register_full_backward_hook(print)
    assert upstream.hooks_of(module) == [print] * 4
