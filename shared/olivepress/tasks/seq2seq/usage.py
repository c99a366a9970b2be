import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
from transformers import AutoTokenizer

folder, prompt = ".", "translate English to German: The house is wonderful."
tokenizer = AutoTokenizer.from_pretrained(folder)
settings = json.loads(Path(folder, "generation_config.json").read_bytes())
encoder, decoder = (ort.InferenceSession(Path(folder, f"{part}.onnx")) for part in ("encoder", "decoder"))


def run(session):
    """Each `present` output is the next step's `past` input."""
    outputs = session.run(None, {value.name: state[value.name] for value in session.get_inputs()})
    state.update(
        {value.name.replace("present", "past"): x for value, x in zip(session.get_outputs(), outputs, strict=True)}
    )


state = {"input_ids": np.array([tokenizer.encode(prompt)], np.int64)}
state["attention_mask"] = state["encoder_attention_mask"] = np.ones_like(state["input_ids"])
run(encoder)
state |= {name.replace("cross", "self"): x[:, :, :0] for name, x in state.items() if "cross" in name}
ids = [settings["decoder_start_token_id"]]
while len(ids) == 1 or (ids[-1] not in np.ravel(settings["eos_token_id"]) and len(ids) < 100):
    state["input_ids"] = np.array([ids[-1:]], np.int64)
    run(decoder)
    best = int(state["logits"][0, -1].argmax())
    ids.append(settings.get("forced_bos_token_id", best) if len(ids) == 1 else best)
print(tokenizer.decode(ids, skip_special_tokens=True))
