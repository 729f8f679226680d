"""The speed and memory of reading a folder of documents."""

import itertools
import random
import resource
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import click
from measuring import COUNT, MAXRSS_UNIT, benchmark, resident_peak, worker

from mlx_mlm.data.files import Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import open_source

MEGABYTE = 1_000_000
PARAGRAPHS, SENTENCES = 10, 8


def write_documents(folder, count):
    """``count`` different files, of eight formats in turn. It needs a checkout, for the tests' writers."""
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.support import documents as write
    from tests.support.corpus import sentence

    def pdf(texts):
        pages = []
        for number, half in enumerate((texts[: PARAGRAPHS // 2], texts[PARAGRAPHS // 2 :]), 1):
            wrapped = [line for text in half for line in (*textwrap.wrap(text, 85), "")]
            pages.append([write.line("A report", 72, 755), *write.lines(wrapped), write.line(str(number), 300, 40)])
        return write.pdf(pages)

    def tagged(texts):
        return "".join(f"<p>{text}</p>" for text in texts)

    writers = {
        "pdf": pdf,
        "docx": lambda texts: write.docx("".join(map(write.paragraph, texts))),
        "pptx": lambda texts: write.pptx(list(map(write.shape, texts))),
        "html": lambda texts: f"<nav><a href=/>Home</a></nav><main>{tagged(texts)}</main>".encode(),
        "nxml": lambda texts: f"<article><body>{tagged(texts)}</body></article>".encode(),
        "epub": lambda texts: write.epub([tagged(texts)]),
        "rtf": lambda texts: (r"{\rtf1 " + r"\par ".join(texts) + "}").encode(),
        "eml": lambda texts: write.mail(texts[0], "\n\n".join(texts[1:]), attachment=rng.randbytes(5000)),
    }
    rng = random.Random(0)
    for number, suffix in zip(range(count), itertools.cycle(writers)):
        texts = [" ".join(sentence(rng) for _ in range(SENTENCES)) for _ in range(PARAGRAPHS)]
        Path(folder, f"{number}.{suffix}").write_bytes(writers[suffix](texts))


def processor_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


class Reader:
    """One reading of the folder, in a process of its own."""

    def measure(self, folder):
        began, used = time.perf_counter(), processor_seconds()
        with open_source(folder) as source:
            sizes = [len(text) for text in read_texts(source.files, ReadOptions(), Notes())]
        return {
            "paragraphs": len(sizes),
            "text_mb": sum(sizes) / MEGABYTE,
            "seconds": time.perf_counter() - began,
            "processor_seconds": processor_seconds() - used,
            "peak_mb": resident_peak() / MEGABYTE,
            # On Linux a child's peak starts from its parent's size, so this is an upper bound.
            "largest_worker_mb": resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * MAXRSS_UNIT / MEGABYTE,
        }


@benchmark
@click.option("--files", type=COUNT, multiple=True, default=[1000, 10000], help="How many files each case has.")
def documents(files):
    """Reading made-up PDF, Word, PowerPoint, HTML, XML, EPUB, RTF and e-mail files, with an empty cache and again."""
    for count in files:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
            write_documents(folder, count)
            for state in ("cold", "cached"):
                with worker("documents.Reader", environment={"MLX_MLM_CACHE": cache}) as side:
                    yield {"case": f"{count:,} files, {state}", **side.measure(folder)}
