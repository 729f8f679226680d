"""From the settings of masking to a masker."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from mlx_mlm.data.documents import Documents
from mlx_mlm.data.masking import MASKERS, Masker, PmiMasker, TermMasker
from mlx_mlm.data.masking.collocations import MIN_COUNT, find_collocations
from mlx_mlm.data.masking_options import MaskingOptions
from mlx_mlm.data.readers.files import listing, printable
from mlx_mlm.pretrained.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def shared_options(settings: MaskingOptions) -> dict[str, Any]:
    """The keyword arguments that every :class:`Masker` takes."""
    names = ("mask_share", "random_share", "predict_rate", "static_masks")
    return {"rate": settings.mask_rate} | {name: getattr(settings, name) for name in names}


def make_masker(
    settings: MaskingOptions, tokenizer: Tokenizer, corpus: Documents | Iterable[str], terms: Sequence[str] = ()
) -> Masker:
    """``settings`` has its rate filled in. ``corpus`` is mined for collocations; ``terms`` are the glossary's."""
    options = shared_options(settings)
    if settings.masking == "pmi":
        found = find_collocations(tokenizer, corpus, size=settings.pmi_size)
        if found:
            examples = [printable(item.text) for item in found[:3]]
            log.info("Found %s collocations: %s", f"{len(found):,}", listing(examples, len(found)))
        else:
            log.warning("No collocation occurs %d times in the data, so only whole words are masked.", MIN_COUNT)
        return PmiMasker(tokenizer, found, **options)
    if settings.masking == "terms":
        masker = TermMasker(tokenizer, terms, boost=settings.term_boost, **options)
        if isinstance(corpus, Documents):
            if share := masker.coverage(corpus):
                log.info("The glossary's %s terms cover %.2g%% of the tokens.", f"{len(terms):,}", 100 * share)
            else:
                log.warning(
                    "No term of %s was found in the data, so only whole words are masked. Its terms were read as: %s",
                    *(settings.terms, listing([repr(term) for term in terms[:3]], len(terms))),
                )
        return masker
    return MASKERS[settings.masking](tokenizer, **options)
