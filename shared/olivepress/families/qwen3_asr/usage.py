import wave

import numpy as np
import onnxruntime_genai as og

folder = "."
with wave.open("speech.wav") as file:
    assert file.getparams()[:3] == (1, 2, 16000), "needs mono, 16 bits and 16 kHz"
    samples = np.frombuffer(file.readframes(-1), np.int16).astype(np.float32) / 32768
seconds, frames = divmod(max(len(samples), 8000) // 160, 100)
count = 13 * seconds + (frames + 7) // 8
audio = f"<|audio_start|>{'<|audio_pad|>' * count}<|audio_end|>"
prompt = f"<|im_start|>system\n<|im_end|>\n<|im_start|>user\n{audio}<|im_end|>\n<|im_start|>assistant\n"

model = og.Model(folder)
tokenizer, inputs = og.Tokenizer(model), og.NamedTensors()
inputs["input_ids"], inputs["waveform"] = tokenizer.encode(prompt)[None], samples[None]
inputs["audio_sizes"] = np.array([count], np.int64)
generator = og.Generator(model, og.GeneratorParams(model))
generator.set_inputs(inputs)
start = generator.token_count()
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[start:]))  # language English<asr_text>The words.
