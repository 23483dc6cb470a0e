"""Lengthening a model's context, in its config."""

from __future__ import annotations

from typing import Any

from ringattn_nn.finetune.options import ModelOptions


def lengthen(config: Any, options: ModelOptions, tokens: int | None) -> str | None:
    """Applies the RoPE options in place, and says what it did. By default the new context is `tokens` long."""
    if options.rope_scaling is None and options.rope_theta is None:
        return None
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope)  # a layer with a window never looks further than it did
    if not rope or "rope_theta" not in rope:
        raise ValueError(f"--rope-scaling and --rope-theta need a model with RoPE, and {text.model_type} has none")
    before, changes = text.max_position_embeddings, []
    if options.rope_theta is not None:
        changes.append(f"theta {rope['rope_theta']:g} to {options.rope_theta:g}")
        rope["rope_theta"] = float(options.rope_theta)
        text.max_position_embeddings = max(before, tokens or 0)
    if options.rope_scaling is not None:
        original = unscaled_context(rope, before, options.rope_scaling)
        if options.rope_factor is None and (tokens or 0) <= before:
            raise ValueError(
                f"--rope-scaling has nothing to lengthen, as the model's context is {before:,} tokens already; "
                "give it longer sequences (--seq-len), or pass --rope-factor"
            )
        factor = float(options.rope_factor or (tokens or 0) / original)
        rope |= {"rope_type": options.rope_scaling, "factor": factor}
        if "type" in rope:  # the older name, which some configs keep
            rope["type"] = options.rope_scaling
        if options.rope_scaling == "yarn":
            rope["original_max_position_embeddings"] = original
        text.max_position_embeddings = round(original * factor)
        changes.append(f"{options.rope_scaling} x {factor:g}")
    return f"RoPE: {', '.join(changes)}; a context of {text.max_position_embeddings:,} tokens, from {before:,}"


def unscaled_context(rope: dict[str, Any], context: int, scaling: str) -> int:
    present = rope.get("rope_type", "default")
    if present == "default":
        return context
    if present != scaling:
        raise ValueError(
            f"--rope-scaling {scaling} would undo the {present} scaling that this model was trained with; "
            "raise --rope-theta instead"
        )
    return rope.get("original_max_position_embeddings") or round(context / rope["factor"])
