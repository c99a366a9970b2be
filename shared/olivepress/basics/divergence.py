"""The KL divergence between two models' outputs, in nats."""

import numpy as np

_LARGEST_EXPONENT = 60


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl(want: np.ndarray, got: np.ndarray) -> np.ndarray:
    """By position, from log-probabilities. This form has no negative terms, so it stays exact for tiny errors."""
    apart = got - want
    bounded = np.minimum(apart, _LARGEST_EXPONENT)
    terms = np.exp(want) * (np.expm1(bounded) - bounded)
    if (is_far := apart > _LARGEST_EXPONENT).any():
        terms[is_far] = np.exp(got[is_far])
    return terms.sum(-1)


def mean_kl(want: np.ndarray, got: np.ndarray) -> float:
    """From logits."""
    return float(kl(log_softmax(want), log_softmax(got)).mean())
