"""diffusers' own classes, against stock in output and gradient. `make sweep-diffusion` runs them all."""

import diffusers
import pytest
import torch
from torch.nn.attention import sdpa_kernel

from ringattn_nn import diffusion
from tests.diffusion import tiny
from tests.diffusion.classes import FORMS
from tests.diffusion.references import TOLERANCE, error, errors, output_of
from tests.support.ranks import config_of
from tests.support.sweeps import only

REFUSED = {
    "NucleusMoEImage": r"transformer_blocks.3.img_mlp \(NucleusMoELayer\) depends on",
    "Prior": r"transformer_blocks.0.attn1 \(Attention\) gives attention a mask",
    "QwenImage21": r"transformer_blocks.0.attn \(QwenImage21Attention\) mixes tokens",
    "T5FilmDecoder": r"decoders.0.layer.0.attention.* mixes tokens",
    "Sana": r"transformer_blocks.0 \(SanaTransformerBlock\) fails on a part of its tokens",
    "SanaVideo": r"transformer_blocks.0 \(SanaVideoTransformerBlock\) fails on a part of its tokens",
}


def compare(name, ring, ulysses, **changes):
    model, inputs = tiny.build(name, **changes)
    if name not in REFUSED:
        return max(errors(model, config_of(ring, ulysses), inputs))
    with pytest.raises(ValueError, match=f"{type(model).__name__} cannot be sharded: {REFUSED[name]}"):
        errors(model, config_of(ring, ulysses), inputs)
    return 0.0


ONE_OF_A_KIND = [
    *(
        "WanVACE",
        "Wan, image to video",
        "HunyuanVideo, token replace",
        "CogVideoX, rotary",
        "LTXVideo, image to video",
        "SD3",
    ),
    *("Flux, ControlNet residuals", "QwenImage, edit", "Cosmos, video to world", "Helios", "Mochi", "Sana"),
    "SkyReelsV2, causal",
]


@pytest.mark.parametrize("name", ONE_OF_A_KIND)
def test_a_ring(pair, name):
    assert max(pair.run(compare, name, 2, 1)) < TOLERANCE


@pytest.mark.parametrize("name", only(["Wan"], ["Wan", "HunyuanVideo"]))
def test_ulysses_with_heads_that_do_not_divide(pair, name):
    assert max(pair.run(compare, name, 1, 2, num_attention_heads=3)) < TOLERANCE


@pytest.mark.sweep
@pytest.mark.parametrize("name", FORMS)
def test_every_class(ranks, name):
    worst = max(max(ranks.run(compare, name, *degrees)) for degrees in [(4, 1), (2, 2), (1, 4)])
    print(f"\n{name}: {'refused' if name in REFUSED else f'exact, within {worst:.0e}'}")
    assert worst < TOLERANCE


@pytest.mark.sweep
def test_how_many_classes_the_sweep_holds_to_be_exact():
    tried = {kind for kind, *_ in FORMS.values()}
    exact = {kind for name, (kind, *_) in FORMS.items() if name not in REFUSED and "ControlNet" not in kind}
    classes = tiny.CLASSES.items()
    untried = {
        name for name, kind in classes if isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)
    } - tried
    print(f"{len(exact)} classes are exact and {len(REFUSED)} refused. Not tried: {', '.join(sorted(untried))}")
    assert len(exact) >= 25 and not REFUSED.keys() & tiny.NAMED


def compare_lengths(name, tokens, text):
    inputs = {
        "Wan": lambda: tiny.video(1, 2, 2 * tokens, text=text),
        "Flux": lambda: tiny.flux(tokens=tokens, text=text),
        "HunyuanVideo": lambda: tiny.hunyuan(frames=1, height=2, width=2 * tokens),
        "Mochi": lambda: tiny.masked(tiny.video(1, 2, 2 * tokens, features=16)),
        "Lumina2": lambda: tiny.masked(tiny.image(2, 2 * tokens)),
        "PRX": lambda: tiny.image(2, 2 * tokens, text=text, attention_mask=tiny.text_mask(text).bool()),
        "QwenImage": lambda: tiny.qwen(((1, 1, tokens),)),
    }
    return max(errors(tiny.build(name)[0], config_of(2), inputs[name]()))


@pytest.mark.parametrize(
    ("name", "tokens", "text"),
    [
        pytest.param("Wan", 1, 7, id="one token"),
        pytest.param("Wan", 13, 7, id="a shard as long as the prompt"),
        pytest.param("Wan", 6, 6, id="as many tokens as the prompt and the modulation"),
        pytest.param("Flux", 16, 16, id="as many tokens as the prompt and the head size", marks=pytest.mark.sweep),
        pytest.param("Flux", 32, 7, id="as many tokens as features", marks=pytest.mark.sweep),
    ],
)
def test_lengths_that_coincide(pair, name, tokens, text):
    assert max(pair.run(compare_lengths, name, tokens, text)) < TOLERANCE


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["Wan", "Flux", "HunyuanVideo", "Mochi", "Lumina2", "PRX", "QwenImage"])
def test_every_short_length(pair, name):
    worst = {tokens: max(pair.run(compare_lengths, name, tokens, 7)) for tokens in range(1, 17)}
    assert max(worst.values()) < TOLERANCE, worst


def deterministically():
    model, inputs = tiny.build("LTXVideo")
    expected = output_of(model, inputs)
    diffusion.enable(model, config_of(2, deterministic=True))
    with sdpa_kernel([]):  # torch's own kernels would not heed the config
        return error(output_of(model, inputs), expected)


def test_deterministic_covers_the_attention_to_the_prompt(pair):
    assert max(pair.run(deterministically)) < TOLERANCE


def rows_of_layers():
    model, inputs = tiny.build("Wan")
    diffusion.enable(model, config_of(2))
    rows = {}
    for name in ("blocks.1.ffn", "proj_out"):
        note = lambda _, args, __, name=name: rows.update({name: getattr(args[0], "local", args[0]).shape[1]})  # noqa: E731
        model.get_submodule(name).register_forward_hook(note)
    model(**inputs)
    sharded = dict(rows)
    diffusion.disable(model)(**inputs)
    return sharded, rows


def test_the_blocks_and_the_head_run_on_a_shard_until_disabled(pair):
    for sharded, disabled in pair.run(rows_of_layers):
        assert set(sharded.values()) == {23} and set(disabled.values()) == {45}


def in_bfloat16():
    model, inputs = tiny.build("QwenImage")
    with torch.inference_mode():
        expected = output_of(model, inputs)
        with torch.autocast("cpu", torch.bfloat16):
            stock = output_of(model, inputs)
            ours = output_of(diffusion.enable(model, config_of(2)), inputs)
    return error(ours.float(), expected) / error(stock.float(), expected)


def test_autocast_rounds_as_stock_does(pair):
    assert max(pair.run(in_bfloat16)) < 1.5


def sound_of_ltx2():
    model, inputs = tiny.build("LTX2Video")
    with torch.no_grad():
        return output_of(diffusion.enable(model, config_of(2)), inputs)


def test_a_second_stream_has_the_same_bits_on_every_rank(pair):
    assert torch.equal(*pair.run(sound_of_ltx2))
