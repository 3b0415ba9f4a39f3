"""Loads a Hugging Face model, by its name or from a folder. No code of the Hub's is run."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from evolve.core.errors import UsageError
from evolve.models import subjects
from evolve.models.manifest import Subject

_DEFAULT_TOKENS = 128


def load(subject: Subject, device: torch.device) -> tuple[nn.Module, Callable[[Any], Any], int | None]:
    """The model, its driver, and the tokens of one pass."""
    model = _model(subject, device)
    if len(subject.inputs) > 1:
        raise UsageError(f"a Hugging Face model takes one --input, its {model.main_input_name}")
    is_text = model.main_input_name == "input_ids"
    if not (is_text or subject.inputs):
        raise UsageError(f"{subject.location} needs the shape of its {model.main_input_name}, as --input")
    room = max(
        1, (getattr(model.config, "max_position_embeddings", None) or 1 << 30) - (subject.generate or 0)
    )
    shape = subjects.parse_input(subject.inputs[0])[0] if subject.inputs else (1, min(_DEFAULT_TOKENS, room))
    if is_text and len(shape) != 2:
        raise UsageError(f"{subject.location} takes a batch of tokens, such as --input 8x512")
    if subject.generate and not model.can_generate():
        raise UsageError(f"{subject.location} is a {type(model).__name__}, which cannot generate")

    def drive(model: Any) -> Any:
        if is_text:
            first = torch.randint(model.get_input_embeddings().num_embeddings, shape, device=device)
        else:
            first = torch.randn(shape, dtype=model.dtype, device=device)
        inputs = {model.main_input_name: first}
        if new := subject.generate:
            mask = {"attention_mask": torch.ones_like(first)} if is_text else {}
            return model.generate(**inputs, **mask, max_new_tokens=new, min_new_tokens=new, do_sample=False)
        if model.config.is_encoder_decoder and is_text:
            inputs["decoder_input_ids"] = first
        return model(**inputs)

    each = subject.generate or (shape[1] if is_text else None)
    return model, drive, each and shape[0] * each


def _model(subject: Subject, device: torch.device) -> Any:
    try:
        import transformers
    except ImportError:
        raise UsageError("Hugging Face models need: pip install 'kernel-evolve[transformers]'") from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(subject.location, trust_remote_code=False)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        kind: Any = next(filter(None, named), None) or transformers.MODEL_MAPPING[type(config)]
        if subject.random_weights:
            with device:
                return kind._from_config(config, dtype=subject.dtype or config.dtype).eval()
        return kind.from_pretrained(subject.location, dtype=subject.dtype or "auto").to(device).eval()
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if subject.kind == "hub":
            raise UsageError(
                f"{subject.location} is no folder, and the Hub does not give it: {cause}"
            ) from None
        hint = "" if subject.random_weights else ". With a config.json alone, add --random-weights"
        raise UsageError(f"cannot load {subject.location}: {cause}{hint}") from None
