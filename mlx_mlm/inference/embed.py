"""``embed`` gives a vector for each text, and ``hidden_states`` a vector for each token."""

import dataclasses
import json
import logging
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import checked_file, writing_file
from mlx_mlm.common.settings import DEFAULT_MODEL
from mlx_mlm.common.units import counted
from mlx_mlm.data.fields import Key
from mlx_mlm.data.files import listing, printable
from mlx_mlm.data.labelled.columns import TEXT, Table, has_words, is_prose
from mlx_mlm.data.labelled.examples import PieceEncoder, PromptedEncoder, Row
from mlx_mlm.inference.forward import Forward, encoder_states
from mlx_mlm.inference.inputs import chunks, file_texts, given_texts, rows_of
from mlx_mlm.inference.settings import EmbedSettings, InputSettings
from mlx_mlm.keywords import Unpack
from mlx_mlm.objectives.pooling import Vectors, row_inputs, slots_for
from mlx_mlm.ops import device
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained, load_for, settings_and_model
from mlx_mlm.pretrained.settings import Recipe

log = logging.getLogger(__name__)
Write = Callable[[Sequence[str], np.ndarray], None]


def embed(texts: str | Iterable[str] | None = None, **options: Unpack[keywords.Embed]) -> np.ndarray:
    """float32 vectors (texts, width) for ``texts``, or for the records of ``data``. One string gives (width,).

    The options are the flags of ``mlx-mlm embed``, with underscores. ``model`` is a Hub id, a folder, or a loaded
    model.
    """
    vectors = np.concatenate([batch for _, batch in stream_vectors(texts, **options)])
    return vectors[0] if isinstance(texts, str) else vectors


def stream_vectors(
    texts: str | Iterable[str] | None = None, **options: Unpack[keywords.Embed]
) -> Generator[tuple[list[str], np.ndarray], None, None]:
    """As :func:`embed`, but yields batches of texts with their vectors. No texts give one empty batch."""
    settings, loaded = settings_and_model(EmbedSettings, options)
    given = given_texts(texts, settings, pairs=False)
    if given and any(len(each) > 1 for each in given):
        raise MlxMlmError("embed takes single texts, and these are pairs. Give a flat list of texts.")
    path = checked_file(settings.output, reads=settings.data, is_ours=_is_vector_file) if settings.output else None
    pretrained = loaded or load_for(settings.locate(settings.model), ENCODER, mapped=True)
    refuse_causal(pretrained.config_keys, pretrained.name, "give vectors")
    recipe = recipe_of(pretrained, settings)
    forward = Forward(pretrained, settings.dtype, settings.quantize)
    encode = PromptedEncoder(pretrained.tokenizer, recipe)
    prompt, width, count = prompt_of(pretrained, recipe, settings), recipe.width(pretrained.config.hidden_size), 0
    skipped = encode.skipped(prompt)
    inputs = file_texts(settings, lambda table: [text_column(table, settings)]) if given is None else given
    with device.working_memory(), ExitStack() as stack:
        as_npy = str(settings.output).lower().endswith(".npy")
        write = stack.enter_context(vector_file(path, width, as_npy=as_npy)) if path else None
        for batch in chunks(text for (text,) in inputs):
            rows = rows_of(encode(batch, prompt), pretrained.tokenizer.pad_id)
            vectors = np.concatenate([row_vectors(forward, row, recipe, skipped) for row in rows])
            count += len(batch)
            if write:
                write(batch, vectors)
            yield batch, vectors
    if not count:
        yield [], np.zeros((0, width), np.float32)
    encode.warn()
    encode.unknown.warn()
    if path:
        log.info("Wrote %s of %s numbers to %s.", counted(count, "vector"), f"{width:,}", settings.output)


def hidden_states(
    texts: str | Iterable[str | Sequence[str]] | None = None, **options: Unpack[keywords.HiddenStates]
) -> list[np.ndarray]:
    """The encoder's output for each text or pair: a float32 array (tokens, width), special tokens included.

    This is transformers' ``last_hidden_state``. A text longer than ``max_seq_length`` is cut, with a warning.
    """
    settings, loaded = settings_and_model(InputSettings, options)
    given = given_texts(texts, settings)
    pretrained = loaded or load_for(settings.locate(settings.model or DEFAULT_MODEL), None, mapped=True)
    refuse_causal(pretrained.config_keys, pretrained.name, "give vectors")
    forward = Forward(pretrained, settings.dtype, settings.quantize)
    encode = PieceEncoder(pretrained.tokenizer, settings.length(pretrained))
    inputs = file_texts(settings, lambda table: [text_column(table, settings)]) if given is None else given
    results: list[np.ndarray] = []
    with device.working_memory():
        for batch in chunks(inputs):
            for row in rows_of(encode(batch), pretrained.tokenizer.pad_id):
                states = forward.values(encoder_states, row_inputs(forward.model, row))
                results += np.split(states[: row.tokens], row.starts[1:])
    encode.warn()
    encode.unknown.warn()
    return results


def row_vectors(forward: Forward, row: Row, recipe: Recipe, skipped: int) -> np.ndarray:
    vectors = Vectors.of(forward.model, row, recipe, skipped, slots_for(row))
    # The texts are already truncated. Without the length, calls with different lengths share a compiled graph.
    pooling = dataclasses.replace(recipe, max_seq_length=None)
    return forward.values(Vectors.__call__, vectors, pooling)[: len(row.starts)]


def text_column(table: Table, settings: InputSettings) -> Key:
    named = table.named("text", "--text-field", settings.text_field, TEXT[:2])
    return named or table.only("text", "--text-field", table.free(is_prose) or table.free(has_words))


def recipe_of(pretrained: Pretrained, settings: EmbedSettings) -> Recipe:
    own = pretrained.recipe
    if own is None and not settings.pooling:
        log.info("%s does not say how to pool, so each vector is the mean of a text's states.", pretrained.name)
    recipe = settings.applied_to(own or Recipe(), pretrained.config.hidden_size)
    own_length = None if settings.max_seq_length else recipe.max_seq_length
    length = own_length or settings.length(pretrained)
    return dataclasses.replace(recipe, max_seq_length=length)


def prompt_of(pretrained: Pretrained, recipe: Recipe, settings: EmbedSettings) -> str:
    if (name := settings.prompt_name) is None:
        return recipe.prompt() if settings.prompt is None else settings.prompt
    if name not in recipe.prompts:
        known = listing([printable(other, 40) for other in recipe.prompts], limit=20)
        has = f"Its prompts are {known}" if recipe.prompts else "It has none"
        raise MlxMlmError(f'{pretrained.name} has no prompt "{printable(name, 40)}". {has}. Give one with --prompt.')
    return recipe.prompts[name]


def json_lines(texts: Sequence[str], vectors: np.ndarray) -> Iterator[str]:
    """One JSON line for each text. Nine digits reproduce every float32 exactly."""
    numbers = ", ".join(["%.9g"] * vectors.shape[1])
    for text, vector in zip(texts, vectors, strict=True):
        yield f'{{"text": {json.dumps(text)}, "embedding": [{numbers % tuple(vector.tolist())}]}}'


def _is_vector_file(path: Path) -> bool:
    """Whether the file has the form that ``embed`` writes. A .npy that holds no array counts as a damaged one."""
    with path.open("rb") as file:
        start = file.readline(2**26)
    if path.suffix.lower() != ".npy":
        return start.startswith(b'{"text": "') and b'", "embedding": [' in start
    is_matrix = re.search(rb"'<f4', 'fortran_order': False, 'shape': \(\d+, \d", start)
    return is_matrix is not None or not start.startswith(np.lib.format.MAGIC_PREFIX)


@contextmanager
def vector_file(path: Path, width: int, *, as_npy: bool) -> Iterator[Write]:
    """Vectors are written as they come. The file appears only when it is complete."""
    with writing_file(path) as file:
        if not as_npy:
            yield lambda texts, vectors: file.writelines(f"{line}\n".encode() for line in json_lines(texts, vectors))
            return
        start = _write_header(file, 0, width)
        yield lambda _, vectors: file.writelines([vectors.astype("<f4").tobytes()])
        _write_header(file, (file.tell() - start) // (4 * width), width)


def _write_header(file: BinaryIO, rows: int, width: int) -> int:
    """Write the .npy header and return its length. NumPy pads it, so that the number of rows can grow."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
    return file.tell()
