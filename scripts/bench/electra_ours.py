"""The step of ``mlx-mlm train --objective electra`` on a new ELECTRA-small."""

import json
import tempfile
from pathlib import Path

from bench import objectives


class Runner(objectives.Runner):
    def __init__(self, workload, text, share):
        with tempfile.TemporaryDirectory() as folder:
            config = Path(folder) / "config.json"
            config.write_text(json.dumps({"model_type": "electra"}))  # The defaults are ELECTRA-small's.
            options = {"objective": "electra", "from_scratch": config, "generator_size": share, "packing": "concat"}
            super().__init__(workload, text, **options)
