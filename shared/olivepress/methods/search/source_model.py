"""A search's samples through the checkpoint in PyTorch."""

from pathlib import Path

import numpy as np
import torch

from olivepress.basics.progress import track
from olivepress.methods import reference
from olivepress.methods.search.subjects import LANGUAGE, Subject
from olivepress.runtime.whisper_tokens import WhisperTokens


def source_answers(checkpoint: Path, subject: Subject) -> list[list[int]]:
    """By transformers' own greedy search."""
    model, rules, answers = reference.load_model(checkpoint, torch.float32), subject.rules, []
    assert rules is not None
    for source in track(subject.sources, "Running the source model"):
        first = torch.from_numpy(next(x for name, x in source.items() if name != LANGUAGE))
        if isinstance(rules, WhisperTokens):
            code = source[LANGUAGE][0, 0] or None
            own = {"language": code, "task": "transcribe"} if rules.is_multilingual else {}
            result = model.generate(first, num_beams=1, max_length=rules.context, return_dict_in_generate=True, **own)
        else:
            result = model.generate(
                first, num_beams=1, do_sample=False, max_new_tokens=rules.most_tokens, return_dict_in_generate=True
            )
        answers.append(np.asarray(result.sequences[0]).tolist())
    return answers
