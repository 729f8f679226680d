"""``generate`` and ``stream_text``."""

import dataclasses
import logging
from collections.abc import Generator, Iterable, Iterator, Sequence

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.fields import Key
from mlx_mlm.data.given import column_named
from mlx_mlm.data.labelled.columns import SOURCES, TARGETS, Table, has_words, is_prose
from mlx_mlm.inference.embed import text_column
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.generation import MAX_SEQUENCES, write
from mlx_mlm.inference.generation.decoding import Decoding, checkpoint_decoding, with_options
from mlx_mlm.inference.generation.prompts import Output, PromptEncoder, Prompts, Style
from mlx_mlm.inference.inputs import chunks, file_texts, given_texts
from mlx_mlm.inference.settings import GenerateSettings
from mlx_mlm.keywords import Unpack
from mlx_mlm.ops import device
from mlx_mlm.pretrained.generation_kind import DIFFUSION
from mlx_mlm.pretrained.loading import Pretrained, as_masked_lm, settings_and_model
from mlx_mlm.pretrained.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_NOT_FOR_DIFFUSION = ("beams", "length_penalty", "min_tokens", "no_repeat_ngram_size", "repetition_penalty")


@dataclasses.dataclass(frozen=True)
class Generated:
    """If a model continues the prompt, ``prompt + text`` is the whole, so ``text`` may start with a space."""

    prompt: str
    text: str
    tokens: int  # not counting the one that ends the text
    finished: bool  # The model ended the text, and not a limit on its length.


@dataclasses.dataclass(frozen=True)
class NewText:
    """The next part of a text. A prompt's last part, which may be empty, has its ``result``."""

    text: str
    result: Generated | None = None


def generate(prompts: str | Iterable[str] | None = None, **options: Unpack[keywords.Generate]) -> list[Generated]:
    """Write a text for each of ``prompts``, or for each record of ``data``.

    The options are the flags of ``mlx-mlm generate``, with underscores. ``model`` is a Hub id, a folder, or a loaded
    model.
    """
    return [part.result for part in stream_text(prompts, **options) if part.result]


def stream_text(
    prompts: str | Iterable[str] | None = None, **options: Unpack[keywords.Generate]
) -> Generator[NewText, None, None]:
    """As :func:`generate`, but yields each text in parts as it is written, in the order of the prompts."""
    settings, loaded = settings_and_model(GenerateSettings, options)
    if not settings.text_field and column_named(prompts, TARGETS):
        settings = dataclasses.replace(settings, text_field=column_named(prompts, SOURCES))
    given = given_texts(prompts, settings, pairs=False)
    if given and any(len(each) > 1 for each in given):
        raise MlxMlmError("generate takes single texts, and these are pairs. Give a flat list of prompts.")
    pretrained = as_masked_lm(loaded or settings.locate(settings.model), mapped=True)
    style, decoding = Style.of(pretrained), _decoding(pretrained, settings)
    forward = Forward(pretrained, settings.dtype, settings.quantize)
    encode = PromptEncoder(pretrained, decoding, settings.max_seq_length)
    inputs = file_texts(settings, lambda table: [_prompt_column(table, settings)]) if given is None else given
    unfinished = at_length = 0
    with device.working_memory():
        for texts in chunks((text for (text,) in inputs), MAX_SEQUENCES):
            for part in _parts(write(forward, encode(texts), decoding), texts, pretrained.tokenizer):
                if part.result and not part.result.finished:
                    # The limit may also count a forced last token.
                    if decoding.max_length is None and part.result.tokens + 1 < decoding.max_tokens:
                        at_length += 1
                    else:
                        unfinished += 1
                yield part
    encode.warn()
    encode.unknown.warn()
    if at_length:
        limit = f"{pretrained.config.max_length:,}"
        log.warning("Stopped at the model's length of %s tokens: %s.", limit, counted(at_length, "text"))
    if unfinished and not style.continues:
        log.warning("Stopped before the end: %s. --max-tokens sets the limit.", counted(unfinished, "text"))


def _prompt_column(table: Table, settings: GenerateSettings) -> Key:
    """In a file of pairs it is the source, even if only the target is prose."""
    if settings.text_field is not None:
        return text_column(table, settings)
    sources, targets = table.free_named(SOURCES), table.free_named(TARGETS)
    others = [key for key in table.free(has_words) if key not in targets]
    if targets and (sources or others):
        return table.only("text", "--text-field", sources or others)
    # Without a target, a column called "source" may only say where a text came from.
    prose = [key for key in table.free(is_prose) if key in sources]
    return table.choose("text", prose[0]) if len(prose) == len(sources) == 1 else text_column(table, settings)


def _decoding(pretrained: Pretrained, settings: GenerateSettings) -> Decoding:
    is_diffusion = Style.of(pretrained).kind == DIFFUSION
    for name in _NOT_FOR_DIFFUSION if is_diffusion else ["tokens_per_step"]:
        if getattr(settings, name) is not None:
            way = "by diffusion" if is_diffusion else "one token at a time"
            raise MlxMlmError(f"{pretrained.name} writes {way}, so it takes no --{name.replace('_', '-')}.")
    asked = checkpoint_decoding(pretrained)
    return with_options(Decoding(asked.max_tokens) if is_diffusion else asked, settings)


def _parts(batches: Iterable[Prompts], texts: Sequence[str], tokenizer: Tokenizer) -> Iterator[NewText]:
    """The first prompt that is not done is followed token by token, and the others wait their turn."""
    waiting, current, index, sent = iter(texts), None, 0, 0
    for prompts in batches:
        if prompts is not current:
            current, index = prompts, 0
        while index < len(prompts):
            (output,) = prompts.outputs[index]
            before = prompts.pieces[index].ids.tolist() if prompts.style.continues else None
            text = _text(tokenizer, before, output)
            if not output.done:
                if len(text) > sent:
                    yield NewText(text[sent:])
                    sent = len(text)
                break
            yield NewText(text[sent:], Generated(next(waiting), text, len(output.ids), output.finished))
            index, sent = index + 1, 0


def _text(tokenizer: Tokenizer, before: list[int] | None, output: Output) -> str:
    """The text of ``output``, which continues the ids ``before`` if there are any.

    Until it is done, this leaves out what later tokens may change: spaces at its end, and a part of a character.
    """
    if before is None:
        text = tokenizer.backend.decode(output.ids).lstrip()
    else:  # Only with the tokens before it can a token be told to begin a word or to continue one.
        context = _context(tokenizer, before)
        text = tokenizer.backend.decode(context + output.ids)[len(tokenizer.backend.decode(context)) :]
    return text.rstrip() if output.done else text.rstrip().rstrip("\ufffd").rstrip()


def _context(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """The last few ``ids``, from the start of a character. A part of one can spoil all the bytes that follow it."""
    ends = [ids[-count:] for count in range(8, 12)]
    return next((end for end in ends if not tokenizer.backend.decode(end).startswith("\ufffd")), ends[0])
