"""Train with transformers from process start to exit: train.py WORKLOAD_JSON TEXT STEPS OUTPUT.

It saves the model and the tokenizer, but no optimizer, and prints its real tokens and its peak memory.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from workloads import Workload

from peers.steps import MaskedStep

workload, text, steps, output = Workload(**json.loads(sys.argv[1])), sys.argv[2], int(sys.argv[3]), sys.argv[4]
side = MaskedStep(workload, text, steps)
tokens = sum(side.step(index)["tokens"] for index in range(steps))
side.model.save_pretrained(output)
side.collate.tokenizer.save_pretrained(output)
print(json.dumps({"tokens": tokens, **side.after_timing()}))
