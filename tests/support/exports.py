"""Tiny models with every head, made by transformers, and running an ONNX export."""

import numpy as np

from tests.support.corpus import lines

HEADS = {
    "classifier": ("AutoModelForSequenceClassification", 3),
    "reranker": ("AutoModelForSequenceClassification", 1),
    "tagger": ("AutoModelForTokenClassification", 5),
    "qa": ("AutoModelForQuestionAnswering", 2),
}
# Of very different lengths. The longest is far beyond the tiny ModernBERT's window.
TEXTS = [lines()[0], "It is.", " ".join(lines()[1:9]), lines()[9]]


def with_head(tiny, head, folder, **config):
    """Save the model ``tiny`` in ``folder`` with a random head, and return it as transformers holds it."""
    import torch
    import transformers

    kind, labels = HEADS[head]
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_pretrained(tiny, num_labels=labels, initializer_range=0.3, **config)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(folder)
    return model.eval()


def run_onnx(folder, inputs, name="model.onnx"):
    """The outputs by name. As in transformers.js, the graph gets those of ``inputs`` that it takes."""
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "onnx" / name)
    arrays = session.run(None, {each.name: np.asarray(inputs[each.name], np.int64) for each in session.get_inputs()})
    return {output.name: array for output, array in zip(session.get_outputs(), arrays, strict=True)}
