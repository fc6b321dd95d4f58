"""Loads a model of the Hugging Face hub, and refuses one that transformers would complete with random weights."""

import re
from typing import Any

# Sound checkpoints lack these: a ViT's pooler and the first skip connection of a DPT, which feed nothing that we read,
# and the norms that a backbone adds to a classifier's stages, which start as plain standardisation.
_SPARE = re.compile(r"(^|\.)(pooler|fusion_stage\.layers\.0\.residual_layer1|hidden_states_norms)\.")


def pretrained(kind: Any, model: str, **options: Any) -> Any:
    """Of one of transformers' classes, without its report. It reads only safetensors."""
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    network, report = kind.from_pretrained(model, use_safetensors=True, output_loading_info=True, **options)
    if absent := sorted(name for name in report["missing_keys"] if not _SPARE.search(name)):
        raise ValueError(f"{model} has no weights for {absent[0]}")
    return network.eval()
