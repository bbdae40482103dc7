"""Real weights in bf16, since random bytes say nothing of how well a model compresses."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rig import CACHE

MODEL = "distilbert/distilgpt2"
FILE = CACHE / "distilgpt2-bf16.safetensors"
CONVERT = """
import sys, torch, transformers
model, folder = sys.argv[1:]
load = transformers.AutoModelForCausalLM.from_pretrained
load(model, dtype=torch.bfloat16, cache_dir=f"{folder}/hub").save_pretrained(folder)
"""


def fetch() -> None:
    """Downloads and converts the model, once. The test cluster's network cannot."""
    if FILE.exists():
        return
    install = Path(__file__).resolve().parent.parent / "training/install"
    tools = subprocess.check_output([install], text=True).strip()
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        convert = [f"{tools}/bin/python", "-c", CONVERT, MODEL, folder]
        subprocess.run(convert, check=True, stdout=sys.stderr)
        Path(folder, "model.safetensors").replace(FILE)


def write(path: Path, share: float) -> None:
    """Writes a valid file of the model's first tensors, which hold about `share` of its bytes."""
    if share >= 1:
        shutil.copy(FILE, path)
        return
    with FILE.open("rb") as model:
        tensors = json.loads(model.read(int.from_bytes(model.read(8), "little")))
        tensors.pop("__metadata__", None)
        limit = share * FILE.stat().st_size
        kept = {name: each for name, each in tensors.items() if each["data_offsets"][0] < limit}
        data = model.read(max(each["data_offsets"][1] for each in kept.values()))
    header = json.dumps(kept).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
