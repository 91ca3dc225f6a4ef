"""The segmentation example, alone and on two ranks."""

import datetime
import re

import pytest
import torch
from torch import distributed

import tapconv
from examples import scenes, segmentation


def test_the_example_learns_draws_and_exports(device, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "new" / "scene.png"
    options = ["--steps", "60", "--batch-size", "2", "--workers", "0", "--device", device, "--picture", str(picture)]
    options += ["--network", str(tmp_path / "net.tap")]
    segmentation.main(options + ["--eager"] * (torch.__version__ < "2.11"))
    output, progress = capsys.readouterr()
    accuracy, majority = map(float, re.findall(r"([\d.]+)%", output))
    assert accuracy > majority + 25
    assert "step 60/60" in progress
    assert picture.read_bytes().startswith(b"\x89PNG")
    points, labels = segmentation.HELD_OUT[1]
    x, rows = segmentation.voxelized(points.to(device))
    logits = tapconv.load(tmp_path / "net.tap", device)(x.features, x.coords)
    assert 100 * (logits.argmax(1)[rows].cpu() == labels).float().mean() > majority + 20


def test_the_example_takes_a_wide_scan_with_attributes_and_holes(device, tmp_path, monkeypatch, capsys):
    points = torch.rand(300, 4) * torch.tensor([160, 120, 20, 1])
    points[0], labels = torch.nan, torch.randint(4, (300,), dtype=torch.uint8)
    assert torch.equal(segmentation.augmented(points)[1:, 3], points[1:, 3])
    x, voxel_labels = segmentation.TrainingSet([(points, labels)])[0]
    network = segmentation.UNet().to(device)
    assert segmentation.mean_loss(network(x.to(device)), voxel_labels.features[:, 0].to(device)).isfinite()

    predicted = segmentation.predict(network, points.to(device))
    assert predicted[0] == -1 and torch.equal(predicted[1:], segmentation.predict(network, points[1:].to(device)))
    assert segmentation.predict(network, points[:1].to(device)).tolist() == [-1]
    monkeypatch.setattr(segmentation, "HELD_OUT", [(points, predicted.clamp(min=0).cpu().byte())])
    segmentation.evaluate(network, torch.device(device), tmp_path / "scene.png")
    assert "on points 100.0%" in capsys.readouterr().out

    segmentation.export(network, torch.device(device), tmp_path / "net.tap")
    x, _ = segmentation.voxelized(points.to(device))
    logits = tapconv.load(tmp_path / "net.tap", device)(x.features, x.coords)
    torch.testing.assert_close(logits.double(), network.double()(x.to(torch.float64)), rtol=1e-2, atol=1e-3)


def gradients(seeds, wrap=lambda network: network):
    torch.manual_seed(0)
    network = segmentation.UNet().double().eval()  # In training, a batch norm sees only its own rank.
    scans = [scenes.Scenes(range(3))[seed] for seed in seeds] or [(torch.empty(0, 3), torch.empty(0, dtype=torch.long))]
    x, rows = segmentation.voxelized([points for points, _ in scans])
    labels = tapconv.functional.pool_points(torch.cat([labels for _, labels in scans])[:, None], rows, x, "mode")
    wrapped = wrap(network)
    segmentation.mean_loss(wrapped(x.to(torch.float64)), labels.features[:, 0]).backward()
    return {name: parameter.grad for name, parameter in network.named_parameters()}


# The seeds of each rank's scenes.
SHARES = [([1, 2], []), ([1], [2])]


def run_rank(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", f"file://{folder / 'store'}", timeout, world_size=2, rank=rank)
    results = [gradients(share[rank], torch.nn.parallel.DistributedDataParallel) for share in SHARES]
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_ranks_give_one_processs_gradients_even_if_one_has_no_sites(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    expected = gradients([1, 2])
    assert all(gradient.any() for gradient in expected.values())
    for rank in range(2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"{rank}.pt"), [expected] * len(SHARES), rtol=1e-10, atol=1e-13
        )
