"""Choose the int8 grids for the keys and values of the audio."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import transformers

from olivepress.families.whisper import split
from olivepress.families.whisper.assemble import FEATURES, features_input
from olivepress.families.whisper.split import Grid
from olivepress.graph import io
from olivepress.runtime.ranges import open_session
from olivepress.tasks.speech import audio
from olivepress.tasks.speech.samples import CALIBRATION, read_clips

_EVERY_NTH_CLIP = 4
# Other speech goes beyond what was seen, and a wider grid costs far less than clipping.
_MARGIN = 1.3


def measure_grids(graph_path: Path) -> list[Grid]:
    model = io.load(graph_path)
    split.keep_encoder(model.graph)
    io.tidy(model)
    names = [output.name or "" for output in model.graph.outputs[1:]]
    shape = features_input(model.graph).shape
    assert shape is not None
    session = open_session(ir.to_proto(model), names, graph_path.parent)
    extractor = transformers.WhisperFeatureExtractor(feature_size=shape[1])
    bounds = []
    for clip in read_clips(CALIBRATION)[::_EVERY_NTH_CLIP]:
        features = extractor(next(audio.windows(clip.audio)).samples, sampling_rate=audio.RATE, return_tensors="np")
        caches = [output[0].swapaxes(0, 1) for output in session.run(None, {FEATURES: features.input_features})]
        in_use = np.ptp(caches[0], axis=(1, 2)) > 0
        bounds.append([(cache[in_use].min(0).ravel(), cache[in_use].max(0).ravel()) for cache in caches])
    grids = []
    for index, (low, high) in enumerate(zip(np.min(bounds, 0)[:, 0], np.max(bounds, 0)[:, 1], strict=True)):
        # Keys and values alternate, and only keys may be shifted.
        centre = (low + high) / 2 if index % 2 == 0 else np.zeros_like(low)
        scale = np.maximum(high - centre, centre - low).clip(min=1e-6) * _MARGIN / 127
        grids.append(Grid(scale, -centre / scale))
    return grids
