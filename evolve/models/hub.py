"""Loads a Hugging Face model, by its name or from a folder. It never runs code from the Hub."""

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
    """Return the model, a function that runs it on random inputs, and the number of tokens in one pass."""
    model = _load_model(subject, device)
    if len(subject.inputs) > 1:
        raise UsageError(f"a Hugging Face model takes one --input, its {model.main_input_name}")
    is_text = model.main_input_name == "input_ids"
    if not (is_text or subject.inputs):
        raise UsageError(f"{subject.location} needs the shape of its {model.main_input_name}, as --input")
    positions = getattr(model.config, "max_position_embeddings", None) or 1 << 30
    max_length = max(1, positions - (subject.generate or 0))
    default_shape = 1, min(_DEFAULT_TOKENS, max_length)
    shape = subjects.parse_input(subject.inputs[0])[0] if subject.inputs else default_shape
    if is_text and len(shape) != 2:
        raise UsageError(f"{subject.location} takes a batch of tokens, such as --input 8x512")
    if subject.generate and not model.can_generate():
        raise UsageError(f"{subject.location} is a {type(model).__name__}, which cannot generate")

    def drive(model: Any) -> Any:
        if is_text:
            main_input = torch.randint(model.get_input_embeddings().num_embeddings, shape, device=device)
        else:
            main_input = torch.randn(shape, dtype=model.dtype, device=device)
        inputs = {model.main_input_name: main_input}
        if new_tokens := subject.generate:
            mask = {"attention_mask": torch.ones_like(main_input)} if is_text else {}
            return model.generate(
                **inputs, **mask, max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False
            )
        if model.config.is_encoder_decoder and is_text:
            inputs["decoder_input_ids"] = main_input
        return model(**inputs)

    tokens_per_row = subject.generate or (shape[1] if is_text else None)
    return model, drive, tokens_per_row and shape[0] * tokens_per_row


def _load_model(subject: Subject, device: torch.device) -> Any:
    try:
        import transformers
    except ImportError:
        raise UsageError("Hugging Face models need: pip install 'kernel-evolve[transformers]'") from None
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(subject.location, trust_remote_code=False)
        classes = (getattr(transformers, name, None) for name in config.architectures or ())
        model_class: Any = next(filter(None, classes), None) or transformers.MODEL_MAPPING[type(config)]
        if subject.random_weights:
            with device:
                return model_class._from_config(config, dtype=subject.dtype or config.dtype).eval()
        return model_class.from_pretrained(subject.location, dtype=subject.dtype or "auto").to(device).eval()
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if subject.kind == "hub":
            raise UsageError(
                f"{subject.location} is not a folder, and cannot be downloaded from the Hub: {cause}"
            ) from None
        hint = "" if subject.random_weights else ". With a config.json alone, add --random-weights"
        raise UsageError(f"cannot load {subject.location}: {cause}{hint}") from None
