"""ONNX, in the folder that transformers.js and sentence-transformers load."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from mlx_mlm.exporting import javascript
from mlx_mlm.exporting.base import Format, NotChecked, Outputs, Sample, Written
from mlx_mlm.exporting.graph import describe
from mlx_mlm.exporting.onnx_graph import AXES, OnnxBuilder
from mlx_mlm.exporting.onnx_int8 import Int8Builder
from mlx_mlm.inference.inputs import chunks
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.tokenizer_files import TOKENIZER_CONFIG

FLOAT_TOLERANCE, INT8_TOLERANCE = 1e-3, 0.15
MAX_BYTES = 2_000_000_000  # of weights inside a graph's file, which protobuf limits to 2 GB
BATCH = 2  # texts at a time in the check, so that one of them is padded


class Onnx(Format):
    @staticmethod
    def require_family(config: EncoderConfig, name: str) -> None:
        """ONNX holds every architecture that can be exported."""

    def write(self, place: Path) -> list[Written]:
        javascript.warn_of_other_tokens(self.source)
        folder = place / "onnx"
        folder.mkdir()
        written = [Written(self._save(OnnxBuilder(), folder / "model.onnx"), FLOAT_TOLERANCE)]
        if self.settings.quantize:
            written.append(Written(self._save(Int8Builder(), folder / "model_quantized.onnx"), INT8_TOLERANCE))
        # In a browser, transformers.js asks for the quantised file unless it is told otherwise.
        options: dict[str, Any] = {} if self.settings.quantize else {"dtype": "fp32"}
        options["use_external_data_format"] = {path.name: _data_of(path).exists() for path, _ in written}
        config, tokenizer = {"transformers.js_config": options}, javascript.tokenizer_keys(self.source)
        self.source.write_side_files(place, {CONFIG: config, TOKENIZER_CONFIG: tokenizer})
        return written

    def _save(self, builder: OnnxBuilder, path: Path) -> Path:
        model = builder.finish(describe(builder, self.source))
        onnx.save_model(model, path, save_as_external_data=builder.bytes > MAX_BYTES, location=_data_of(path).name)
        return path

    def run(self, path: Path, samples: Sequence[Sample]) -> Iterator[Outputs]:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise it reports its use to Microsoft.
        try:
            import onnxruntime
        except ModuleNotFoundError:
            raise NotChecked("ONNX Runtime is not installed. Install it with: pip install 'mlx-mlm[onnx]'") from None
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
                    output.name: array[row, :length] if AXES[1] in output.shape else array[row]
                    for output, array in zip(session.get_outputs(), arrays, strict=True)
                }

    def usage(self, dest: Path) -> str:
        return javascript.usage(self.source, dest, "q8" if self.settings.quantize else "fp32")


def _data_of(path: Path) -> Path:
    """The file for the weights of a large graph, under the name that transformers.js expects."""
    return path.with_name(f"{path.name}_data")
