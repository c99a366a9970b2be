import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
from PIL import Image, ImageOps

folder = "."
settings = json.loads(Path(folder, "inference.json").read_bytes())
steps, session = settings["preprocessing"], ort.InferenceSession(Path(folder, "model.onnx"))
image = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB" if len(steps["mean"]) == 3 else "L")
resize, (height, width) = steps["resize"], steps["size"]
size = resize[::-1] if isinstance(resize, list) else [int(resize * side / min(image.size)) for side in image.size]
left, top = (size[0] - width) // 2, (size[1] - height) // 2
pixels = np.atleast_3d(image.resize(size, steps["resample"]).crop((left, top, left + width, top + height)))
pixels = ((pixels * steps["rescale"] - steps["mean"]) / steps["std"]).transpose(2, 0, 1)[None]
(wanted,) = session.get_inputs()
best = session.run(None, {wanted.name: pixels.astype(np.float16 if "16" in wanted.type else np.float32)})[0].argmax()
print(settings["labels"][best] if settings["labels"] else best)
