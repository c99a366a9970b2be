import json
from pathlib import Path

import onnxruntime_genai as og

folder = "."
model = og.Model(folder)
processor = model.create_multimodal_processor()
is_multilingual = json.loads(Path(folder, "generation_config.json").read_bytes()).get("is_multilingual", True)
prompt = f"<|startoftranscript|>{'<|en|><|transcribe|>' * is_multilingual}<|notimestamps|>"
generator = og.Generator(model, og.GeneratorParams(model))
generator.set_inputs(processor([prompt], audios=og.Audios.open("speech.wav")))
while not generator.is_done():
    generator.generate_next_token()
print(processor.decode(generator.get_sequence(0)))
