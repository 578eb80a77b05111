"""Solutions and workload files in flashinfer-bench's formats."""

import json

import numpy as np
from safetensors.numpy import save_file

DEFINITION = "top_k_top_p_sampling_from_probs_v16"
DRAW = """
import torch

def draw(probs, top_k=None, top_p=None):
    ranked, ids = probs.sort(-1, descending=True)
    width = probs.shape[1]
    if top_k is not None:
        k = torch.as_tensor(top_k).reshape(-1, 1)
        ranked = ranked * ((torch.arange(width) < k) | (k <= 0))
        ranked = ranked / ranked.sum(-1, keepdim=True)
    if top_p is not None:
        before = ranked.cumsum(-1) - ranked
        kept = before < torch.as_tensor(top_p).reshape(-1, 1)
        ranked = ranked * (kept | (torch.arange(width) == 0))
    return ids.gather(1, torch.multinomial(ranked, 1))[:, 0]
"""
RIGHT = """
from .lib.helper import draw

def run(probs, top_k, top_p):
    assert (str(probs.dtype), str(top_k.dtype)) == ("torch.float32", "torch.int32")
    assert probs.shape[1] == 16 and top_k.shape == top_p.shape == probs.shape[:1]
    return draw(probs, top_k, top_p)
"""
# One program draws for a block of rows, since the interpreter runs programs one by one.
TRITON = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(probs, top_k, out, seed, count, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < count
    cells = rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    p = tl.load(probs + cells, mask=live[:, None], other=1.0)
    k = tl.load(top_k + rows, mask=live, other=1)
    above = tl.sum((p[:, None, :] > p[:, :, None]).to(tl.int32), 2)
    mass = tl.cumsum(tl.where(above < k[:, None], p, 0.0), 1)
    target = tl.rand(seed, rows) * tl.max(mass, 1)
    tl.store(out + rows, tl.sum((mass <= target[:, None]).to(tl.int64), 1), mask=live)

def run(probs, top_k, samples):
    seed = int(torch.randint(2**31 - 1, ()))
    kernel[(triton.cdiv(len(probs), 1024),)](probs, top_k, samples, seed, len(probs), 1024, 16)
"""


def write_solution(folder, code=RIGHT, definition=DEFINITION, helper="lib/helper.py", **spec):
    solution = {
        "name": "mine",
        "definition": definition,
        "author": "tests",
        "spec": {
            "language": "python",
            "target_hardware": ["cpu"],
            "entry_point": "main.py::run",
            "destination_passing_style": False,
        }
        | spec,
        "sources": [{"path": "main.py", "content": code}, {"path": helper, "content": DRAW}],
    }
    (path := folder / "solution.json").write_text(json.dumps(solution))
    return path


def probs(rows):
    return np.random.default_rng(rows).dirichlet(np.ones(16), rows).astype(np.float32)


def tensors(top_k, top_p=None):
    given = {"probs": probs(len(top_k)), "top_k": np.int32(top_k)}
    return given if top_p is None else given | {"top_p": np.float32(top_p)}


def write_workloads(root, workloads, definition=DEFINITION):
    """Laid out as the data set is. An input is an array, or its description."""
    for folder in ("workloads/sampling", "blob"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    lines = []
    for index, given in enumerate(workloads):
        arrays = {name: value for name, value in given.items() if isinstance(value, np.ndarray)}
        save_file(arrays, root / (blob := f"./blob/{index}.safetensors"))
        inputs = given | {
            name: {"type": "safetensors", "path": blob, "tensor_key": name} for name in arrays
        }
        axes = {"batch_size": len(arrays["probs"]) if "probs" in arrays else 2}
        workload = {"uuid": f"w{index}", "axes": axes, "inputs": inputs}
        lines.append(json.dumps({"definition": definition, "solution": None, "workload": workload}))
    (path := root / "workloads/sampling/set.jsonl").write_text("\n".join(lines) + "\n")
    return path
