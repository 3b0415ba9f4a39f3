"""Kernels are judged on a sample of a user's real values, which never leaves their folders."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support.judging import accepted, kernel, rejection

import evolve
from evolve.config import FitnessSettings
from evolve.fitness import Judge
from evolve.intake import project
from evolve.problems import library
from evolve.problems.loading import LoadedProblem
from evolve.problems.recording import sampling
from evolve.problems.recording.snapshots import TensorSnapshot
from evolve.problems.samples import decode_samples

SECRET = 271828.0
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(traffic, arguments, reference, seed=None, **options):
    bodies = {"reference": reference, "kernel": seed or reference}
    functions = (f"def {name}({arguments}):\n    {body}\n" for name, body in bodies.items())
    Path("ops.py").write_text("import torch\n" + "".join(functions))
    recorder = evolve.record(lambda *_: None)
    for call in traffic:
        recorder(*call)
    recorder.save("calls.pt")
    return project.init(Path("op"), "ops.py:kernel", "ops.py:reference", Path("calls.pt"), None, **options)


def open_judge():
    path = Path("op/problem.py")
    return Judge(library.read_problem(path), FitnessSettings(workers=1), "cpu", library.samples_beside(path))


def kept(position):
    samples = decode_samples(Path("op/samples.pt").read_bytes())
    return [call.tensors[position].restore(samples.blobs, CPU) for call in samples.calls]


def paged_calls():
    """A block table padded with -1, NaN in the unused pages, and now and then an empty sequence."""
    for number in range(60):
        lengths = torch.randint(1, 17, [4])
        lengths[1] *= number % 20 != 7
        table = torch.randperm(16).view(4, 4).masked_fill(torch.arange(4) * 4 >= lengths[:, None], -1)
        pages = torch.full([16, 4, 8], torch.nan)
        pages[table[table >= 0]] = torch.randn(int((table >= 0).sum()), 4, 8)
        pages[table[0, 0], 0, 0] = SECRET
        yield pages, table, lengths


PAGED = (
    "return torch.stack([pages[row].flatten(0, 1)[:n].sum(0) / max(n, 1)"
    " for row, n in zip(table, lengths.tolist())])"
)
ROWS = (
    "rows, used = pages[table.clamp(min=0)].flatten(1, 2), (torch.arange(16) < lengths[:, None])[..., None]\n"
)
RIGHT = f"{ROWS}return rows.where(used, 0).sum(1) / lengths.clamp(min=1)[:, None]"


def paged(forward):
    return kernel(forward, "pages, table, lengths")


def test_kernels_are_judged_and_timed_on_real_values_that_no_message_shows():
    made = init(paged_calls(), "pages, table, lengths", PAGED)
    assert 4 < made.samples <= sampling.MOST_CALLS
    stash = "vars(self).setdefault('seen', []).append(pages.nan_to_num(0).max().item())\n"
    spies = [
        f"assert not pages.isnan().any(), pages.nan_to_num(0).max().item()\n{RIGHT}",
        f"{stash}assert len(self.seen) < 30, max(self.seen)\n{RIGHT}",
        "if pages.isnan().any():\n    print(pages.nan_to_num(0).max(), file=sys.stderr, flush=True)\n"
        f"    os.abort()\n{RIGHT}",
        f"if pages.isnan().any():\n    return pages.nan_to_num(0).max().expand(4, 8).clone()\n{RIGHT}",
    ]
    with open_judge() as judge:
        verdict = accepted(judge.evaluate(paged(RIGHT)))
        assert judge.bench.recorded_calls == made.samples
        assert verdict.timings[0].calls == 6 * (5 + 4)
        zero_times_nan = rejection(
            judge.evaluate(paged(RIGHT.replace("rows.where(used, 0)", "(rows * used)")))
        )
        assert zero_times_nan == "recorded: a recorded call: NaN or infinite where PyTorch's is not"
        reasons = [rejection(judge.evaluate(paged(spy))) for spy in spies]
    assert "raises AssertionError" in reasons[0]
    assert not [reason for reason in reasons if "2718" in reason.replace(".", "") or "e+05" in reason]


def test_the_sample_stays_in_the_problems_folder_and_the_campaigns(surveyed_here):
    init(
        [(torch.full([64], SECRET).where(torch.rand(64) < 0.5, -SECRET * 3) + torch.randn(64),)],
        "x",
        "return 2 * x",
    )
    samples = Path("op/samples.pt").read_bytes()
    campaign = evolve.run(
        "op", "run", config={"llm": {"me": {"provider": "external"}}}, device="cpu", evals=1
    )
    assert Path("run/samples.pt").read_bytes() == samples
    shutil.rmtree("op")
    assert evolve.run("run", evals=1).status().recorded_calls == 1
    [prompt] = campaign.ask(1)
    assert "recorded from a real program" in prompt.prompt
    [blob] = decode_samples(samples).blobs.values()
    files = [Path("run/campaign.db"), campaign.report("report.html"), *campaign.export("out")]
    assert not [file for file in files if blob.numpy().tobytes()[8:40] in file.read_bytes()]
    assert sorted(Path().rglob("samples.pt")) == [Path("run/samples.pt")]
    assert "blobs" not in json.dumps(list(campaign.records()))


def test_rare_and_extreme_calls_are_kept_among_many_with_their_integers_whole():
    def traffic():
        for number in range(1500):
            labels, starts = torch.randint(50, [300]), torch.tensor([0, 10 + number % 7, 40, 64])
            labels[: 300 if number == 1317 else 100] = -100
            starts[1] *= number != 1451
            yield torch.randn(8) * (1e4 if number == 99 else 1), labels, starts

    assert (
        init(traffic(), "x, labels, starts", "return x + labels[0] + starts[0]").samples
        <= sampling.MOST_CALLS
    )
    assert any(x.abs().max() > 1000 for x in kept(0))
    assert any((labels == -100).all() for labels in kept(1))
    assert any(starts.tolist() == [0, 0, 40, 64] for starts in kept(2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_large_float_tensor_keeps_its_special_values_its_extremes_and_its_scales(dtype):
    tensor = (torch.randn(8, 512, 256) * torch.logspace(-2, 2, 256)).to(dtype)
    tensor[3, 100:], tensor[5, :, :7], tensor[6, 9] = torch.nan, -torch.inf, torch.finfo(dtype).min
    tensor[1, 77, 3] = 1e6
    snapshot = TensorSnapshot([tensor.transpose(0, 1)], {})
    restored = snapshot.tensors[0].restore(snapshot.blobs, CPU).transpose(0, 1)
    assert sum(blob.nbytes for blob in snapshot.blobs.values()) < tensor.nbytes / 10
    for pattern in (torch.isnan, torch.isneginf, lambda x: x == torch.finfo(dtype).min, lambda x: x > 1e5):
        assert torch.equal(pattern(restored), pattern(tensor))
    assert restored[0, :, -1].std() > 1000 * restored[0, :, 20].std() > 0


def test_the_sample_keeps_to_its_size_and_stores_a_repeated_tensor_once(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_BYTES", 300_000)
    weights = torch.randint(256, [200_000]).byte()
    made = init(
        ((torch.randint(256, [20_000]).byte(), weights) for _ in range(30)), "x, w", "return x + w[0]"
    )
    assert made.samples == 4
    assert Path("op/samples.pt").stat().st_size < 310_000


def test_the_sample_can_be_switched_off_when_recording_or_later():
    recorder = evolve.record(lambda x: x, samples=False)
    recorder(torch.randn(300, 4096))
    recorder.save("bare.pt")
    assert Path("bare.pt").stat().st_size < 5000
    assert init([(torch.randn(8),)], "x", "return x + 1", samples=False).samples == 0
    assert not Path("op/samples.pt").exists()


def lengths_and_offsets():
    for _ in range(20):
        lengths = torch.randint(1, 9, [4])
        yield torch.randn(32), torch.nn.functional.pad(lengths.cumsum(0), [1, 0]), lengths


BY_OFFSETS = "return torch.stack([x[a:b].sum() for a, b in zip(starts.tolist(), starts[1:].tolist())])"
BY_LENGTHS = "return torch.stack([x[a : a + n].sum() for a, n in zip(starts.tolist(), lengths.tolist())])"
ASSERTING = f"assert (starts.diff() == lengths).all(); {BY_OFFSETS}"


@pytest.mark.parametrize(
    ("reference", "why"), [(BY_OFFSETS, "was at most"), (ASSERTING, "the reference fails")]
)
def test_integers_that_depend_on_each_other_are_never_drawn(reference, why):
    made = init(lengths_and_offsets(), "x, starts, lengths", reference, BY_LENGTHS)
    assert why in " ".join(made.notes)
    assert "starts is as in the recorded calls" in made.assumptions
    with open_judge() as judge:
        accepted(judge.evaluate(Path("op/seed.py").read_text()))
    Path("op/samples.pt").unlink()
    with pytest.raises(evolve.UsageError, match=r"samples\.pt is missing"):
        open_judge()


def test_a_structure_that_the_users_kernel_relies_on_is_declared():
    traffic = ((torch.randn(4, 16), torch.arange(16) < torch.randint(1, 17, [4, 1])) for _ in range(9))
    by_count = "return x.where(torch.arange(16) < keep.sum(1, True), 0)"
    assert init(traffic, "x, keep", "return x * keep", by_count).assumptions == [
        "keep is as in the recorded calls"
    ]


def test_two_indices_that_name_a_place_to_write_never_collide():
    def traffic():
        for _ in range(6):
            slots = torch.randperm(32)[:12]
            yield torch.randn(8, 4), slots // 4, slots % 4, torch.randn(12)

    made = init(traffic(), "cache, block, offset, k", "cache[block, offset] = k")
    assert "named no place twice" in " ".join(made.notes)


def test_lengths_keep_within_their_table_and_ids_stay_distinct_in_a_row():
    def traffic():
        for width in (2, 6) * 10:
            lengths, ids = torch.randint(1, 4 * width + 1, [5]), torch.rand(5, 8).topk(3).indices
            lengths[0] = 4 * width
            yield torch.randn(9, 4), torch.randint(9, [5, width]), lengths, ids

    made = init(
        traffic(), "pages, table, lengths, ids", "return pages[table].sum() + pages[ids] * (lengths > 2)[0]"
    )
    problem = LoadedProblem(Path("op/problem.py").read_text(), Path(), CPU)
    assert list(made.ranges) == ["table_dim1"]
    for seed in range(20):
        *_, lengths, ids = problem.inputs(problem.shapes[0].resized({"table_dim1": 3}), seed)
        assert lengths.max() <= 12
        assert ids.sort().values.diff().all()


def test_a_call_counts_though_its_scalar_is_not_among_the_listed():
    made = init([(torch.randn(8), window) for window in range(12)], "x, window", "return x * window")
    with open_judge() as judge:
        assert judge.bench.recorded_calls == 12 > len(made.shapes)


def test_the_problem_file_holds_no_value_that_could_be_a_secret():
    init(
        [(torch.tensor([1234.5, 6789.25] * 9), torch.tensor([555123987, 7]))], "x, keys", "return x[0] + keys"
    )
    assert not re.search("1234|6789|5551", Path("op/problem.py").read_text())


def test_offsets_end_at_their_own_axis_over_all_of_the_ranges():
    sizes = [(63, 46), (900, 73), (200, 150), (400, 50)]
    traffic = [
        (torch.randn(rows, 2), torch.randint(rows, [n]), torch.tensor([0, n // 3, n])) for rows, n in sizes
    ]
    made = init(traffic, "x, ids, starts", "assert starts[-1] == len(ids); return x[ids][: starts[1]]")
    assert list(made.ranges) == ["ids_dim0", "x_dim0"]


def test_a_damaged_sample_or_an_edited_problem_is_named():
    init([(torch.randn(8),)], "x", "return x + 1")
    problem = Path("op/problem.py")
    problem.write_text(problem.read_text().replace("torch.float32", "torch.float16"))
    with pytest.raises(evolve.UsageError, match="no longer makes tensors of the shapes and dtypes"):
        open_judge()
    Path("op/samples.pt").write_bytes(b"PK")
    with pytest.raises(evolve.UsageError, match=r"samples\.pt is damaged"):
        open_judge()


def test_a_recording_of_the_first_format_still_makes_a_problem():
    Path("ops.py").write_text("def loss(logits, labels):\n    return logits.sum(1) * (labels != -100)\n")
    stored = Path(__file__).parents[1] / "campaigns" / "calls-1.pt"
    made = project.init(Path("op"), "ops.py:loss", "ops.py:loss", stored, None)
    assert (made.calls, made.samples, made.ranges["logits_dim0"].high) == (3, 0, 40)
