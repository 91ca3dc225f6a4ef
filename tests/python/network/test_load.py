"""`tapconv.load`: stored files, frames of every size, threads, and bad files and inputs."""

import gc
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import tapconv
from deployed import GRID, TOLERANCES, assert_same, make_frame
from tapconv._testing.replay import Replay

# The first format's files. They are stored data: never write them again.
STORED = Path(__file__).parents[2] / "data"
SEGMENTER = STORED / "segmenter-v1.tap"


@pytest.fixture(scope="module")
def expected():
    """For each file, a frame and the result of its model in float64."""
    return torch.load(STORED / "networks-v1.pt", weights_only=True)


def moved(frame, device):
    return [tensor.to(device) for tensor in frame]


@pytest.mark.parametrize("name", ["segmenter", "detector"])
def test_stored_files_still_give_their_results(expected, device, name):
    frame, result = expected[name]
    net = tapconv.load(STORED / f"{name}-v1.tap", device)
    assert net.device.type == device
    assert_same(net(*moved(frame, device)), result, TOLERANCES[torch.float32])


def test_an_overflow_names_the_level_and_the_count_and_the_next_frame_is_right(expected, device):
    net, (frame, result) = tapconv.load(SEGMENTER, device), expected["segmenter"]
    assert net.max_sites == (400, 300, 1200, 1200)
    with pytest.raises(OverflowError, match=r"401 sites on level 0 \(input\), whose capacity is 400"):
        net(*make_frame(401, device=device))
    scattered = torch.cartesian_prod(*map(torch.arange, (2, 4, 6, 7)))[:301] * torch.tensor([1, 2, 2, 2])
    with pytest.raises(OverflowError, match=r"301 sites on level 1 \(down.0\), whose capacity is 300"):
        net(*moved((torch.ones(301, 4), scattered), device))
    assert net(*moved((torch.ones(300, 4), scattered[:300]), device))["logits"].shape == (300, 3)
    assert_same(net(*moved(frame, device)), result, TOLERANCES[torch.float32])


def test_an_empty_frame_gives_no_rows(device):
    result = tapconv.load(SEGMENTER, device)(*make_frame(0, device=device))
    assert result["logits"].shape == (0, 3)
    assert (result["grown"].shape, result["grown"].spatial_shape) == ((0, 4), GRID)
    scores = result["scores"][0]  # Only the bias is left.
    assert torch.equal(scores[0], scores[1])
    assert ((scores > 0) & (scores < 1)).all()


def test_results_outlive_later_frames_and_hold_no_workspace(expected, device):
    net, (frame, result) = tapconv.load(SEGMENTER, device), expected["segmenter"]
    first = net(*moved(frame, device))
    net(*make_frame(100, 5, device=device))
    del net
    gc.collect()
    assert_same(first, result, TOLERANCES[torch.float32])
    assert first["logits"].untyped_storage().nbytes() == first["logits"].nbytes


def test_threads_share_a_network_each_on_its_stream(device):
    net = tapconv.load(SEGMENTER, device)
    frames = [make_frame(100 + 50 * seed, seed, device=device) for seed in range(2)]
    alone = [net(*frame)["logits"].cpu() for frame in frames]

    def repeat(index):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return all(torch.equal(net(*frames[index])["logits"].cpu(), alone[index]) for _ in range(100))

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(repeat, range(2))) == [True, True]


def test_one_graph_serves_frames_of_every_size(expected, device):
    if device != "cuda":
        pytest.skip("graphs are CUDA's")
    net, (frame, result) = tapconv.load(SEGMENTER, device), expected["segmenter"]
    replay = Replay(net, make_frame(400, device=device))
    logits = [info.name for info in net._outputs].index("logits")
    for inputs in (make_frame(0), make_frame(300, 3), frame):
        replay.set_inputs(moved(inputs, device))
        replay.launch()
        assert len(replay.outputs()[logits]) == len(inputs[0])
    assert_same(replay.outputs()[logits], result["logits"], TOLERANCES[torch.float32])


def test_inputs_may_be_int64_strided_or_need_gradients(expected):
    (features, coords), result = expected["segmenter"]
    strided = features.T.contiguous().T.requires_grad_()
    assert_same(tapconv.load(SEGMENTER)(strided, coords.long()), result, TOLERANCES[torch.float32])


FEATURES, COORDS = make_frame(10)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((FEATURES,), TypeError, "takes features and coords, but was given 1"),
        ((FEATURES, COORDS.numpy()), TypeError, "coords must be a"),
        ((FEATURES.half(), COORDS), ValueError, "features must be float32, not float16"),
        ((FEATURES[:, :3], COORDS), ValueError, r"features must have shape \[rows, 4\]"),
        ((FEATURES, COORDS[:, 1:]), ValueError, r"coords must have shape \[rows, 4\]"),
        ((FEATURES, COORDS[:9]), ValueError, "10 rows of features, but 9 of coords"),
        ((FEATURES.to("meta"), COORDS), ValueError, "features is on meta, but the network is on cpu"),
        ((FEATURES, COORDS + torch.tensor([0, 9, 0, 0])), ValueError, "row 0 .* axis 0 is outside the grid"),
        ((FEATURES, COORDS + torch.tensor([0, 0, 2**32, 0])), ValueError, "axis 1 is outside the grid"),
        ((FEATURES, COORDS + torch.tensor([2, 0, 0, 0])), ValueError, "not below the batch size 2"),
    ],
)
def test_bad_inputs_are_refused(inputs, error, message):
    with pytest.raises(error, match=message):
        tapconv.load(SEGMENTER)(*inputs)


def sealed(body):
    return SEGMENTER.read_bytes()[:8] + struct.pack("<IIQ", 1, zlib.crc32(body), len(body)) + body


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:12], "truncated"),
        (lambda data: data[:-1], "truncated: its header promises"),
        (lambda data: data + b"\0", "corrupted: its header promises"),
        (lambda data: data[:999] + bytes([data[999] ^ 4]) + data[1000:], "checksum"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version 2, .* use a newer tapconv"),
        (lambda data: b"\x08\x07\x12\x07pytorch" * 9, "not a tapconv network"),
        (lambda data: sealed(data[24:].replace(b"upsample", b"resample")), "resample .* no such kind of node"),
        (lambda data: sealed(data[24:].replace(b'{"dict"', b'["dict"')), "structure of its outputs"),
        (lambda data: sealed(data[24:].replace(b'{"array": 0', b'{"array": 9')), "structure of its outputs"),
        (lambda data: sealed(data[24:].replace(b'["tapconv"', b'["os.path"')), "structure of its outputs"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, spoil, message):
    (path := tmp_path / "bad.tap").write_bytes(spoil(SEGMENTER.read_bytes()))
    with pytest.raises(ValueError, match=f"bad.tap: .*{message}"):
        tapconv.load(path)


def test_limits_devices_and_paths_are_checked(tmp_path):
    with pytest.raises(ValueError, match="but max_bytes is 20000"):
        tapconv.load(SEGMENTER, max_bytes=20_000)
    with pytest.raises(ValueError, match="the CPU or a CUDA device"):
        tapconv.load(SEGMENTER, "meta")
    with pytest.raises(FileNotFoundError):
        tapconv.load(tmp_path / "absent.tap")
    with pytest.raises(IsADirectoryError):
        tapconv.load(tmp_path)
