"""Whole blocks, from float32 answers: small torch blocks, and pretrained ones.

Arguments name the rows, or single blocks as in `pythia:3`. With none, every row runs.
Each row's first block is also imitated, with the same queries and time. The row `profile` gives the
learner's time over that of its matrix products.
"""

import resource
import sys
import tempfile
import time

import numpy as np
import torch
import transformers
from harness import Table
from threadpoolctl import threadpool_limits
from torch import nn

import headwise
from headwise.imitation.soap import Soap
from headwise.imitation.student import RATE
from headwise.learners.network import learn_network
from headwise.learners.network.units import Hidden
from headwise.models.feed_forward import after_norm
from headwise.models.sphere import Sphere

TEXT = (
    "The harbour town kept two clocks. One stood on the customs house and followed the railway, "
    "and the other hung in a shop window and followed the tide. In 1884, visitors set their "
    "watches by the first, and were surprised to find the ferry gone."
)
SEEDS, NEEDED = range(200, 220), 18
# The share of units within 1%, the error, the queries and the seconds that each row may have.
TARGETS = {
    **dict.fromkeys(["gelu", "relu", "swiglu"], (1, 1e-3, 40_000, 60)),
    "pythia": (1, 1e-3, 70_000, 120),
    "whisper": (0.99, 1e-2, 130_000, 600),
    "dinov2": (0.99, 1e-2, 130_000, 600),
    "gpt2": (0.99, 1e-2, 220_000, 1800),
    "smol": (0.99, 1e-2, 260_000, 1800),
    "pythia-bfloat16": None,  # only tried
}
PRETRAINED = {
    "pythia": ("EleutherAI/pythia-14m", range(6)),
    "whisper": ("openai/whisper-tiny", [0]),
    "dinov2": ("facebook/dinov2-small", [5]),
    "gpt2": ("openai-community/gpt2", [2, 5, 9]),
    "smol": ("HuggingFaceTB/SmolLM2-135M", [10, 20]),
    "pythia-bfloat16": ("EleutherAI/pythia-14m", [2]),
}


def small_block(kind, seed):
    """With torch's initial weights, and norms that are not the plain ones."""
    torch.manual_seed(seed)
    d = (32, 64, 96)[seed % 3]
    if kind == "swiglu":
        sizes = {"hidden_size": d, "intermediate_size": 8 * d // 3, "num_attention_heads": 4}
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=8)
        block = transformers.LlamaModel(config).layers[0]
        for linear in (x for x in block.modules() if isinstance(x, nn.Linear)):
            linear.reset_parameters()
    else:
        block = nn.TransformerEncoderLayer(d, 4, 4 * d, 0, kind, batch_first=True, norm_first=True)
    for vector in (x for x in block.parameters() if x.ndim == 1):
        vector.data += 0.1 * torch.randn(vector.shape)
    X = np.random.default_rng(seed).standard_normal((4, 32, d))
    return headwise.from_torch(block), headwise.read_weights(block, part="whole"), X


def dinov2_truth(block):
    """From its arrays, with each branch's scale folded into its last projection."""
    p = {name: x.detach().double().numpy() for name, x in block.named_parameters()}
    linears = [x for x in block.attention.modules() if isinstance(x, nn.Linear)]
    (q, qb), (k, kb), (v, vb), (o, ob) = (
        (x.weight.detach().double().numpy(), x.bias.detach().double().numpy()) for x in linears
    )
    first, second = p["layer_scale1.lambda1"], p["layer_scale2.lambda1"]
    before, after = (
        headwise.Norm("layer", eps=1e-6, gain=p[f"norm{i}.weight"], bias=p[f"norm{i}.bias"])
        for i in (1, 2)
    )
    biases = {"q_bias": qb, "k_bias": kb, "v_bias": vb, "o_bias": first * ob}
    half = headwise.Attention.from_qkv(
        q, k, v, first[:, None] * o, 6, **biases, norm=before, residual=True
    )
    network = headwise.FeedForward(
        p["mlp.fc1.weight"],
        p["mlp.fc2.weight"].T * second,
        bias=p["mlp.fc1.bias"],
        offset=p["mlp.fc2.bias"] * second,
        activation="gelu",
        norm=after,
    )
    return headwise.Block(half, network)


@torch.no_grad()
def pretrained_block(row, layer):
    """Whisper hears a rising tone in noise, and DINOv2 sees Matplotlib's sample photograph."""
    name = PRETRAINED[row][0]
    if row == "dinov2":
        from matplotlib import cbook, image

        host = transformers.AutoModel.from_pretrained(name)
        photo = image.imread(cbook.get_sample_data("grace_hopper.jpg"))[:448:4, :448:4] / 255
        pixels = torch.tensor((photo - 0.45) / 0.225).float().permute(2, 0, 1)[None]
        X = host(pixels, output_hidden_states=True).hidden_states[layer].double().numpy()
        block = host.encoder.layer[layer]
        return headwise.from_torch(block, dim=384), dinov2_truth(block), X
    if row == "whisper":
        t = torch.arange(80_000) / 16_000
        sound = torch.sin(900 * t * (1 + t)) * torch.sin(9 * t)
        sound += 0.1 * torch.randn(t.shape, generator=torch.Generator().manual_seed(0))
        heard = transformers.AutoFeatureExtractor.from_pretrained(name)(
            sound.numpy(), sampling_rate=16_000, return_tensors="pt"
        )
        encoder = transformers.AutoModel.from_pretrained(name).encoder
        states = encoder(heard.input_features, output_hidden_states=True).hidden_states
        X = states[layer][:, :64].double().numpy()
    else:
        X = headwise.activations(name, [TEXT], layer)
    dtype = "bfloat16" if row.endswith("bfloat16") else "float32"
    oracle = headwise.from_pretrained(name, layer, part="block", dtype=dtype)
    return oracle, headwise.read_weights(name, layer, part="whole"), X


def error_on(X, model, oracle):
    """Over every prefix of X, relative to what the block adds."""
    prefixes = [X[:, :n] for n in range(1, X.shape[1] + 1)]
    missed, added = np.transpose(
        [
            [np.sum((y - z) ** 2) for z in (model(x), x[:, -1])]
            for x in prefixes
            for y in [oracle(x)]
        ]
    )
    return np.sqrt(np.mean(missed / added))


def imitation_error(oracle, truth, X, queries, seconds):
    """The student has the block's shape and angles, and reads every position of 8 tokens."""
    student, rng = truth.to_torch(causal=False).float(), torch.Generator().manual_seed(0)
    weights = [x for x in student.parameters() if x.ndim > 1 and x is not student.attention.skip]
    for x in weights:
        x.data = torch.randn(x.shape, generator=rng) * 0.3 / truth.dim**0.5
    offsets = [student.offset.zero_(), student.attention.offset.zero_()]
    every, tokens = oracle.every_position(), torch.randn(queries, 8, truth.dim, generator=rng)
    began = time.perf_counter()
    answers = torch.empty_like(tokens)
    for x, y in zip(tokens.split(512), answers.split(512), strict=True):
        y.copy_(every.run(x.double().numpy()))
    student.attention.causal = np.allclose(
        every(X[:1, :1])[0, 0], every(X[:1, :2])[0, 0], 0.01, 0.01
    )
    optimiser = Soap([x.requires_grad_() for x in weights + offsets], lr=0)
    while (done := (time.perf_counter() - began) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = RATE * 32 / truth.dim * min(1, 2 * (1 - done))
        rows = torch.randint(queries, (128,), generator=rng)
        optimiser.zero_grad()
        with torch.enable_grad():
            (student(tokens[rows]) - answers[rows]).square().mean().backward()
        optimiser.step()
    return error_on(X, lambda x: student(torch.tensor(x))[:, -1].numpy(), oracle)


def profile():
    """On Pythia-14m's first network, with the time of its answers left out."""
    network = pretrained_block("pythia", 0)[1].network
    asking = []

    def answers(Z):
        began = time.perf_counter()
        found = after_norm(network, Z).astype("f4").astype(float)
        asking.append(time.perf_counter() - began)
        return found

    sphere = Sphere(len(network.offset), True, np.random.default_rng(0))
    with threadpool_limits({"libscipy_openblas": 1}), torch.profiler.profile() as seen:
        began = time.perf_counter()
        learn_network(Hidden(answers, sphere, 4e-4, torch.device("cpu")), None, None)
        seconds = time.perf_counter() - began - sum(asking)
    products = [x for x in seen.key_averages() if x.key in ("aten::mm", "aten::bmm", "aten::addmm")]
    ratio = 1e6 * seconds / sum(x.self_cpu_time_total for x in products)
    print(f"The network's learner takes {ratio:.1f} times as long as its matrix products.")
    Table.missed |= ratio > 2


@torch.no_grad()
def trial(row, place, imitate):
    small = row not in PRETRAINED
    oracle, truth, X = (small_block if small else pretrained_block)(row, place)
    began = time.perf_counter()
    try:
        result = headwise.recover_whole_block(oracle, rng=place + 1, progress=False)
    except headwise.RecoveryError as error:
        print(f"{row}:{place} {error}", file=sys.stderr)
        if not (result := error.partial):
            return {"returned": False, "units": 0, "error": np.inf, "queries": error.queries}
    seconds, found = time.perf_counter() - began, headwise.compare(result.model, truth)
    promised = [x.error <= 10 * result.uncertainty[x.a] for x in found.matched]
    promised += [x.error <= 10 * result.unit_uncertainty[x.a] for x in found.units]
    return {
        "imitation": imitation_error(oracle, truth, X, result.queries, seconds)
        if imitate
        else None,
        "result": result,
        "returned": result.verified,
        "units": sum(x.error < 0.01 for x in found.units) / truth.network.units,
        "spare": result.model.network.units - truth.network.units,
        "error": error_on(X, result.model, oracle),
        "queries": result.queries,
        "seconds": seconds,
        "broken": result.verified and bool(found.differences or not all(promised)),
    }


def put_back(results):
    """Pythia-14m with every block replaced, saved and loaded again."""
    name, load = PRETRAINED["pythia"][0], transformers.AutoModelForCausalLM.from_pretrained
    original = copy = load(name, dtype="float32")
    for layer, result in enumerate(results):
        copy = headwise.substitute(copy, result, layer)
    with tempfile.TemporaryDirectory() as folder:
        copy.save_pretrained(folder)
        copy = load(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer("The harbour town kept", return_tensors="pt")
    texts = [x.generate(**prompt, max_new_tokens=30, do_sample=False) for x in (copy, original)]
    print(f"The copy's 30 greedy tokens are {'the same' if torch.equal(*texts) else 'DIFFERENT'}.")
    Table.missed |= not torch.equal(*texts)


def meets(row, run):
    units, error, queries, seconds = TARGETS[row] or (0, np.inf, np.inf, np.inf)
    if not run["returned"] or run["units"] < units or run["error"] > error:
        return False
    return run["queries"] <= queries and run["seconds"] <= seconds


def main(arguments):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    header = "Returned", "Met", "Units within 1%", "Error", "Queries", "Seconds", "Broken promises"
    table = Table("Blocks", *header, "Imitation's error")
    for row, _, given in (x.partition(":") for x in arguments or [*TARGETS, "profile"]):
        if row == "profile":
            profile()
            continue
        places = [*map(int, given.split(","))] if given else PRETRAINED.get(row, [0, SEEDS])[1]
        runs = []
        for place in places:
            runs.append(trial(row, place, imitate=not (runs or given)))
            print(f"{row}:{place}", runs[-1] | {"result": ""}, file=sys.stderr, flush=True)
        met, broken = sum(meets(row, x) for x in runs), sum(x.get("broken", 0) for x in runs)
        models = [x for x in runs if x["returned"]] or runs
        worst = {key: max(x.get(key, 0) for x in models) for key in ("error", "queries", "seconds")}
        table.row(
            row,
            f"{sum(x['returned'] for x in runs)} of {len(runs)}",
            met,
            f"{min(x['units'] for x in models):.1%}",
            f"{worst['error']:.1e}",
            f"{worst['queries']:,}",
            f"{worst['seconds']:.0f}",
            broken,
            runs[0].get("imitation") or "",
            met=TARGETS[row]
            and not broken
            and met >= (len(runs) if row in PRETRAINED or given else NEEDED),
        )
        if row == "pythia" and not given and all(x["returned"] for x in runs):
            put_back([x["result"] for x in runs])
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")
    return Table.missed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
