import json
from pathlib import Path

import onnxruntime_genai as og

folder, prompt = ".", "Name three colours."
model = og.Model(folder)
tokenizer = og.Tokenizer(model)
if Path(folder, "chat_template.jinja").exists():
    prompt = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": prompt}]))
else:
    tokenizer.update_options(add_special_tokens="true")
generator = og.Generator(model, og.GeneratorParams(model))
generator.append_tokens(tokenizer.encode(prompt))
start = generator.token_count()
while not generator.is_done() and generator.token_count() < start + 100:
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[start:]))
