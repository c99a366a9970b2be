import json

import onnxruntime_genai as og

folder = "."
model = og.Model(folder)
processor = model.create_multimodal_processor()
prompt = og.Tokenizer(model).apply_chat_template(json.dumps([{"role": "user", "content": "[IMG]What is this?"}]))
generator = og.Generator(model, og.GeneratorParams(model))
generator.set_inputs(processor(prompt, images=og.Images.open("photo.jpg")))
start = generator.token_count()
while not generator.is_done() and generator.token_count() < start + 100:
    generator.generate_next_token()
print(processor.decode(generator.get_sequence(0)[start:]))
