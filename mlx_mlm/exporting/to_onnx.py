"""ONNX, in the folder that transformers.js and sentence-transformers load."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.exporting import ExportSettings
from mlx_mlm.exporting.base import Format, NotChecked, Outputs, Sample, Written
from mlx_mlm.exporting.graph import describe, require_description
from mlx_mlm.exporting.onnx_graph import OnnxBuilder
from mlx_mlm.exporting.source import Source
from mlx_mlm.inference.inputs import chunks

FLOAT_TOLERANCE = 1e-3
BATCH = 2  # texts in the check, so that one of them is padded


class Onnx(Format):
    def __init__(self, source: Source, settings: ExportSettings) -> None:
        super().__init__(source, settings)
        require_description(source)
        if settings.quantize:
            raise MlxMlmError("ONNX is written in float32. Leave out --quantize.")

    def write(self, place: Path) -> list[Written]:
        self.source.write_side_files(place)
        (place / "onnx").mkdir()
        builder = OnnxBuilder()
        onnx.save_model(builder.finish(describe(builder, self.source)), place / "onnx" / "model.onnx")
        return [Written(place / "onnx" / "model.onnx", FLOAT_TOLERANCE)]

    def run(self, path: Path, samples: Sequence[Sample]) -> Iterator[Outputs]:
        try:
            import onnxruntime
        except ModuleNotFoundError:
            raise NotChecked("It was not checked, for lack of ONNX Runtime: pip install 'mlx-mlm[onnx]'") from None
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for batch in chunks(samples, BATCH):
            lengths = np.array([len(sample.ids) for sample in batch])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids, types = np.full(mask.shape, self.source.tokenizer.pad_id), np.zeros(mask.shape, int)
            ids[mask] = np.concatenate([sample.ids for sample in batch])
            types[mask] = np.concatenate([sample.types for sample in batch])
            given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            arrays = session.run(None, {each.name: given[each.name].astype(np.int64) for each in session.get_inputs()})
            for row, length in enumerate(lengths):
                yield {
                    output.name: array[row, :length] if "sequence_length" in output.shape else array[row]
                    for output, array in zip(session.get_outputs(), arrays, strict=True)
                }

    def usage(self, dest: Path) -> str:
        return f"// Load {json.dumps(str(dest))} with @huggingface/transformers."
