"""Drives a peer's checkout in a process of its own, through its public functions.

    python -m benchmarks.peer CHECKOUT WORK.npz

It reads the name of a work on each line of stdin, does it once, and answers with a line of JSON.
"""

import argparse
import collections
import importlib
import json
import pathlib
import subprocess
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np

# The file that identifies a peer, and what it is compared with.
_KINDS = {
    "models/CAVPModel.py": "cavp_released",
    "captioning/models/AttModel.py": "updown",
    "pyciderevalcap/ciderD/ciderD.py": None,
}
PEER_WORKS = ("xe_step", "scst_step", "beam", "reward")


def counterpart(checkout: pathlib.Path) -> str | None:
    """Our model that does the checkout's work; None for the reward."""
    for marker, model in _KINDS.items():
        if (checkout / marker).exists():
            return model
    sys.exit(
        f"{checkout} is not daqingliu/CAVP, ruotianluo/ImageCaptioning.pytorch or ruotianluo/cider."
    )


class Peer:
    """The benchmark's handle on the process."""

    def __init__(self, checkout: pathlib.Path, work: pathlib.Path) -> None:
        self.name = checkout.resolve().name
        command = [sys.executable, "-B", "-m", __name__, str(checkout), str(work)]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __call__(self, work: str) -> dict[str, float]:
        assert self._process.stdin
        assert self._process.stdout
        print(work, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline() or sys.exit(f"{self.name} failed."))

    def close(self) -> None:
        self._process.communicate()


def _cider_works(data: Any) -> dict[str, Callable[[], float]]:
    def spell(ids: np.ndarray) -> str:
        return " ".join(map(str, ids[ids != 0]))

    scorer = importlib.import_module("pyciderevalcap.ciderD.ciderD").CiderD(df="corpus")
    words = data["grams"].astype(">u8").view(">u2").reshape(-1, 4).tolist()
    grams = (tuple(str(word) for word in gram if word) for gram in words)
    inner = scorer.cider_scorer  # As if it had loaded these frequencies from a file.
    inner.df_mode, inner.ref_len = "stored", np.log(float(data["documents"]))
    inner.document_frequency = collections.defaultdict(
        float, zip(grams, data["counts"].tolist(), strict=True)
    )
    texts = iter(np.split(data["reference_ids"], data["reference_lengths"].cumsum()))
    references = [[spell(next(texts)) for _ in range(count)] for count in data["reference_counts"]]
    truths = {row: references[image] for row, image in enumerate(data["owners"])}
    results = [{"image_id": i, "caption": [spell(row)]} for i, row in enumerate(data["candidates"])]
    np.testing.assert_allclose(
        scorer.compute_score(truths, results)[1], data["expected"], atol=1e-9
    )
    words_each = np.count_nonzero(data["candidates"], axis=1).mean() - 1
    return {"reward": lambda: (scorer.compute_score(truths, results), words_each)[1]}


class _Cider:
    """pycocoevalcap's CIDEr-D in place of the peers' submodule, which a checkout may lack."""

    def __init__(self, **_: Any) -> None:
        self._cider = importlib.import_module("pycocoevalcap.cider.cider").Cider()

    def compute_score(self, truths: dict, results: list[dict]) -> tuple:
        candidates = {result["image_id"]: result["caption"] for result in results}
        return self._cider.compute_score({key: truths[key] for key in candidates}, candidates)


class _Pacer:
    """Ends the peer's captions at the lengths that ours have; see `workload.Paced`."""

    def __init__(self, model: Any, lengths: Any) -> None:
        self.lengths, self.mode, self.position, self.calls = lengths, "", 0, 0
        begin = model.init_hidden

        def init_hidden(size: int) -> Any:
            self.position, self.calls = 0, self.calls + 1
            return begin(size)

        model.init_hidden = init_hidden
        model.logit.register_forward_hook(self._bias)

    def _bias(self, module: Any, inputs: Any, logits: Any) -> Any:
        if not self.mode:
            return logits
        rows, first = len(logits), self.lengths[:, 0]
        if self.mode == "image by image":
            lengths = first[(self.calls - 1) % len(first)].expand(rows)
        elif module.training:
            lengths = self.lengths.flatten()
        else:
            lengths = first.repeat_interleave(rows // len(first))
        logits[:, 0] += 400.0 * (self.position >= lengths) - 200
        self.position += 1
        return logits


def _model_works(data: Any, authors: bool) -> dict[str, Callable[[], float]]:
    torch = importlib.import_module("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        torch.Tensor.cuda = lambda self, *_, **__: self
    stand_in: Any = types.SimpleNamespace(CiderD=_Cider, Cider=_Cider)
    for name in ("pyciderevalcap.ciderD.ciderD", "pyciderevalcap.cider.cider"):
        sys.modules[name] = sys.modules[f"cider.{name}"] = stand_in

    features, boxes = torch.tensor(data["features"]).float(), torch.tensor(data["boxes"])
    tokens, classes = torch.tensor(data["tokens"]).long().to(device), int(data["classes"])
    pooled, area = features.mean(1).to(device), (boxes[..., 2:] - boxes[..., :2]).prod(-1, True)
    regions = (torch.cat([features, boxes, area], -1) if authors else features).to(device)
    ours = json.loads(str(data["model"]))
    options = argparse.Namespace(
        **{"caption_model": "cavp" if authors else "updown", "vocab_size": classes - 1},
        **{"rnn_size": ours["hidden"], "input_encoding_size": ours["embedding"]},
        **{"att_hid_size": ours["attention"], "num_layers": 2},
        **{
            "fc_feat_size": pooled.shape[-1],
            "att_feat_size": regions.shape[-1],
            "use_bn": int(authors),
        },
        **{"drop_prob_lm": ours["dropout"], "seq_length": 16, "max_length": 16},
        **{
            "cider_reward_weight": 1,
            "bleu_reward_weight": 0,
            "start_from": None,
            "label_smoothing": 0,
        },
        vocab={str(i): f"w{i}" for i in range(1, classes)},
    )
    prefix = "" if authors else "captioning."
    model = importlib.import_module(f"{prefix}models").setup(options).to(device)
    rewards = importlib.import_module("misc.rewards" if authors else "captioning.utils.rewards")
    losses = importlib.import_module("misc.utils" if authors else "captioning.modules.losses")
    rewards.CiderD_scorer = _Cider()  # type: ignore[attr-defined]
    optimizer, pacer = (
        torch.optim.Adam(model.parameters(), 0.0),
        _Pacer(model, (tokens != 0).sum(-1)),
    )

    labels = torch.nn.functional.pad(tokens, (1, 0))
    masks = (torch.arange(18, device=device) < pacer.lengths[..., None] + 2).float()
    images = pooled, regions, torch.ones(regions.shape[:2], device=device)
    # The authors' loader repeats each image for its five captions.
    batch = tuple(x.repeat_interleave(5, 0) for x in images) if authors else images
    truths = list(data["tokens"][..., :16])

    @torch.autocast(device, enabled=False)
    def update(loss: Any, captions: Any) -> float:
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        return (captions != 0).sum(-1).float().mean().item()

    def xe_step() -> float:
        pacer.mode, flat, kept = "", labels.flatten(0, 1), masks.flatten(0, 1)
        output = model.train()(*batch[:2], flat if authors else labels[..., :-1], batch[2])
        return update(losses.LanguageModelCriterion()(output, flat[:, 1:], kept[:, 1:]), tokens)

    def scst_step() -> float:
        pacer.mode = "together"
        sampling = {"sample_max": 0} if authors else {"sample_method": "sample", "sample_n": 5}
        samples, log_probs = model.train()(*batch, opt=sampling, mode="sample")
        if authors:
            reward = rewards.get_self_critical_reward(
                model, *batch, {"gts": truths}, samples, options
            )
        else:
            with torch.no_grad():
                greedy, _ = model.eval()(*batch, opt={"sample_method": "greedy"}, mode="sample")
            reward = rewards.get_self_critical_reward(greedy, truths, samples, options)
        reward = torch.tensor(reward).float().to(device)
        return update(losses.RewardCriterion()(log_probs, samples.data, reward), samples)

    @torch.no_grad()
    def beam() -> float:
        pacer.mode, pacer.calls = "image by image" if authors else "together", 0
        captions, _ = model.eval()(*images, opt={"beam_size": 5, "sample_n": 1}, mode="sample_beam")
        return (captions != 0).sum(-1).float().mean().item()

    in_precision = torch.autocast(device, torch.bfloat16, enabled=bool(data["bfloat16"]))
    works = {"xe_step": xe_step, "scst_step": scst_step, "beam": beam}
    return {name: in_precision(work) for name, work in works.items()}


def _serve(checkout: pathlib.Path, work: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # The peers print.
    sys.path.insert(0, str(checkout))
    model, data = counterpart(checkout), dict(np.load(work))
    works = _model_works(data, model == "cavp_released") if model else _cider_works(data)
    for line in sys.stdin:
        began = time.perf_counter()
        words = works[line.strip()]()
        answer = {"seconds": time.perf_counter() - began, "words": float(words)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(pathlib.Path(sys.argv[1]), sys.argv[2])
