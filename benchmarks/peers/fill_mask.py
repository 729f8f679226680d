"""Print the ids that transformers' pipeline gives for one mask: fill_mask.py MODEL TEXT."""

import sys

from transformers import pipeline

fill = pipeline("fill-mask", model=sys.argv[1])
print([answer["token"] for answer in fill(sys.argv[2].replace("[MASK]", fill.tokenizer.mask_token))])
