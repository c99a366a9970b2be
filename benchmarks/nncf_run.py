"""NNCF's quantize_with_accuracy_control on each part in turn. It runs in an environment of its own.

Its metric is teacher-forced top-1 agreement, which is far cheaper for it than decoding would be.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["NNCF_CI"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import nncf
import numpy as np
import onnx
import onnxruntime as ort

start, folder = time.perf_counter(), Path(sys.argv[1])
pairs = [tuple(map(np.array, pair)) for pair in json.loads(Path(sys.argv[2]).read_text())]
paths = [folder / f"{part}_model.onnx" for part in ("encoder", "decoder")]
encoder, decoder = map(ort.InferenceSession, paths)
sources = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids, _ in pairs]
targets = [
    {
        "input_ids": reply,
        "encoder_attention_mask": source["attention_mask"],
        "encoder_hidden_states": encoder.run(None, source)[0],
    }
    for source, (_, reply) in zip(sources, pairs, strict=True)
]
wanted = [decoder.run(["logits"], target)[0].argmax(-1) for target in targets]


def agreement(model, rows):
    session, rates = ort.InferenceSession(model.SerializeToString()), []
    for at in rows:
        if len(session.get_inputs()) == 2:
            logits = decoder.run(["logits"], targets[at] | {"encoder_hidden_states": session.run(None, sources[at])[0]})
        else:
            logits = session.run(["logits"], targets[at])
        rates.append(float(np.mean(logits[0].argmax(-1) == wanted[at])))
    return float(np.mean(rates)), rates


for path, feeds in zip(paths, (sources, targets), strict=True):
    data = nncf.Dataset(list(range(len(feeds))), feeds.__getitem__)
    nncf.quantize_with_accuracy_control(onnx.load(path), data, data, agreement, model_type=nncf.ModelType.TRANSFORMER)
print(round(time.perf_counter() - start))
