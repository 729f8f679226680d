"""Convert a checkpoint between Hugging Face's layout and the MLX one."""

import os
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.loading import load_for
from mlx_mlm.pretrained.quantization import make_plain, quantize_model
from mlx_mlm.pretrained.saving import save
from mlx_mlm.pretrained.sentence_files import SentenceFiles, replace_files
from mlx_mlm.pretrained.settings import ConvertSettings
from mlx_mlm.pretrained.tokenizer_files import OLD_SIDE_FILES


def convert(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str] | None = None,
    *,
    to: str = ConvertSettings.to,
    dtype: str | None = ConvertSettings.dtype,
    quantize: int | None = ConvertSettings.quantize,
    overwrite: bool = ConvertSettings.overwrite,
) -> Path:
    """Write ``source``, a Hub id or a folder in either layout, to the folder ``dest``, which is returned.

    ``to`` is "mlx" or "hf". By default the folder is ``weights/NAME-TO``, followed by any ``dtype`` and bits.
    ``quantize`` is 4 or 8; "hf" dequantises. The adapters of a LoRA checkpoint are merged. The files of
    sentence-transformers are kept.
    """
    settings = ConvertSettings(to=to, dtype=dtype, quantize=quantize, overwrite=overwrite)
    if dest is None:
        name = Path(source).resolve().name if Path(source).is_dir() else Path(source).name
        bits = f"{settings.quantize}bit" if settings.quantize else None
        dest = Path("weights", "-".join(filter(None, [name, settings.to, settings.dtype, bits])))
    folder = Path(os.path.expanduser(dest))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if folder.exists() and not folder.is_dir():
        raise MlxMlmError(f"{folder} is a file. Give a folder to write to.")
    if not settings.overwrite and folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise MlxMlmError(f"The folder {folder} is not empty. Choose another, or replace its model with --overwrite.")
    if settings.quantize and folder.is_dir() and folder.samefile(find_model(os.fspath(source))):
        raise MlxMlmError(f"Quantising loses precision for good, so it does not replace {folder}. Give another folder.")
    pretrained = load_for(source, None)
    beside = SentenceFiles(pretrained.name, pretrained.folder).contents(pretrained.config.max_length)
    if pretrained.model.adapters():
        make_plain(pretrained.model)
    if settings.quantize:
        quantize_model(pretrained.model, settings.quantize)
    save(pretrained, folder, layout=settings.to, dtype=settings.dtype)
    replace_files(folder, beside)
    if not folder.samefile(pretrained.folder):
        for name in OLD_SIDE_FILES:  # transformers would apply those of the replaced model to this one
            (folder / name).unlink(missing_ok=True)
    return folder
