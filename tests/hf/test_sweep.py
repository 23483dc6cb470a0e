"""Every causal model type of the installed transformers, on two ranks: exact, or refused by name.

`pytest -m sweep -s tests/hf/test_sweep.py -k TYPE` checks one type, and prints the verdict.
"""

import copy
import re
import warnings
from collections import Counter

import pytest
import torch
import transformers
import transformers.masking_utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ringattn_nn import hf
from tests.hf import references
from tests.hf.models import gradient_of
from tests.hf.tiny import PAD, tiny_model
from tests.support.ranks import config_of

pytestmark = pytest.mark.sweep
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
FEWEST_EXACT = 158 if hasattr(transformers.masking_utils, "create_compression_mask") else 125
TOLERANCE = 1e-4
FEATURES = re.compile(
    "AttentionInterface|encoder-decoder|cross-attention|recurrent layer|position_ids|attention mask|to attention|"
    "eager attention|keys that are not one per token|groups of tokens|bidirectional|z-loss"
)


@pytest.fixture(scope="module")
def verdicts():
    return {}


def outcome_of(stock_run, sharded_run, error_of):
    try:
        expected = stock_run()
    except Exception as error:
        return "no stock run", f"{type(error).__name__}: {error}"
    try:
        error = error_of(sharded_run(), expected)
    except ValueError as refusal:
        if not FEATURES.search(str(refusal)):
            raise
        return "refused", str(refusal)
    return "exact" if error <= TOLERANCE else "WRONG", f"{error:.0e}"


def outcomes_of(kind):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    config = config_of(2)
    try:
        stock = tiny_model(kind)
        if getattr(stock.config.get_text_config(), "attn_logit_softcapping", None):  # which SDPA lacks
            stock = tiny_model(kind, attention="eager")
    except Exception as error:
        return {"building": ("no stock run", f"{type(error).__name__}: {error}")}
    twin, enabled = copy.deepcopy(stock), []

    def sharded():
        enabled[:] = enabled or [hf.enable(twin, config)]
        return enabled[0].train(stock.training)

    outcomes = {}
    for name, make in references.BATCHES.items():
        batch, calls = make()
        stock.train(name == "plain" and not draws_noise(stock, batch))
        outcomes[name] = outcome_of(
            lambda calls=calls: stock_loss_and_gradient(stock, calls),
            lambda batch=batch, name=name: references.sharded_loss_and_gradient(
                sharded(), batch, config, chunked_loss=name == "packed"
            ),
            references.error_of,
        )
        if outcomes[name][0] == "refused" and name == "plain":
            return outcomes
    options = references.prompt() | references.GREEDY | {"pad_token_id": PAD}
    outcomes["generating"] = outcome_of(
        lambda: stock.generate(**options),
        lambda: hf.generate(sharded(), prefill_chunk_size=6, **options),
        references.generation_error,
    )
    return outcomes


def stock_loss_and_gradient(model, calls):
    """The model's own loss for a whole batch; Whisper's, for one, does not shift the labels."""
    if len(calls) > 1:
        return references.stock_loss_and_gradient(model, calls)
    model.zero_grad()
    (loss := model(**calls[0], use_cache=False).loss).backward()
    return loss.detach(), gradient_of(model)


def draws_noise(model, batch):
    """Then only its evaluation mode has one right result."""
    state = torch.get_rng_state()
    try:
        model.train()(batch["input_ids"], use_cache=False)
    except Exception:
        return True
    return not torch.equal(state, torch.get_rng_state())


def verdict_of(outcomes):
    kinds = {kind for kind, _ in outcomes.values()}
    if "exact" in kinds and "WRONG" not in kinds and len(kinds) > 1:
        return "exact in part"
    return next(kind for kind in ("WRONG", "refused", "no stock run", "exact") if kind in kinds)


@pytest.mark.parametrize("kind", TYPES)
def test_exact_or_refused_by_name(pair, verdicts, kind):
    outcomes, _ = pair.run(outcomes_of, kind)
    verdicts[kind] = verdict_of(outcomes)
    details = {
        f"{name}: {result}, {detail[:250]!r}" for name, (result, detail) in outcomes.items() if result != "exact"
    }
    print(f"\n{kind}: {verdicts[kind]}", *sorted(details), sep="\n    ")
    assert verdicts[kind] != "WRONG", outcomes
    if verdicts[kind] == "no stock run":
        pytest.skip(f"transformers does not run a tiny {kind}")


def test_enough_are_exact(verdicts):
    if len(verdicts) < len(TYPES) / 2:
        pytest.skip("counts the types of a whole sweep")
    counts = Counter(verdicts.values())
    print(f"\ntransformers {transformers.__version__}: {dict(counts)}")
    assert counts["exact"] >= FEWEST_EXACT
