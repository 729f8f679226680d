"""``export``: the table of formats, and the settings. ``--help`` reads this file, so it imports nothing heavy."""

from dataclasses import dataclass
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import PathLike, setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.pretrained.model_names import LocationSettings

# Each format's subclass of ``Format``. Its libraries are in the extra of the same name, and are imported with it.
FORMATS = {
    "onnx": "mlx_mlm.exporting.to_onnx:Onnx",
    "gguf": "mlx_mlm.exporting.to_gguf:Gguf",
    "coreml": "mlx_mlm.exporting.to_coreml:CoreMl",
}
_SUFFIXES = {".gguf": "gguf", ".mlpackage": "coreml"}


@dataclass(frozen=True, kw_only=True)
class ExportSettings(LocationSettings, ReadOptions):
    """Every setting of ``export``."""

    main = ("to", "quantize", "data", "overwrite")

    to: str | None = setting(
        None,
        "The format to write. Default: gguf or coreml if DEST ends in .gguf or .mlpackage, else onnx.",
        choices=tuple(FORMATS),
    )
    quantize: int | None = setting(None, "Store the matrices in 8 bits.", choices=(8,), metavar="8")
    data: tuple[str, ...] = setting(
        (),
        "Check the export on the first texts of this file, folder or glob. Default: built-in English.",
        metavar="PATH",
        path=True,
    )
    overwrite: bool = setting(False, "Replace an earlier export.")
    max_seq_length: int | None = setting(
        None, "Core ML: the longest input, in tokens. Default: the model's own, but at most 512.", minimum=8
    )

    def format_for(self, dest: PathLike) -> str:
        """The format to write, if the other settings suit it."""
        name = self.to or _SUFFIXES.get(Path(dest).suffix.lower(), "onnx")
        if self.max_seq_length and name != "coreml":
            raise MlxMlmError("Only Core ML has fixed lengths. Leave out --max-seq-length, or give --to coreml.")
        if self.quantize and name == "coreml":
            raise MlxMlmError("Core ML is exported in float16 only. Leave out --quantize.")
        return name


def described(measure: str, agreement: float) -> str:
    """An agreement in words. Every measure but a cosine is a share."""
    return f"{measure} {agreement:.6f}" if "cosine" in measure else f"{measure} {agreement:.1%}"
