from dataclasses import replace

import numpy as np
import pytest
import torch
from splatlabel.models.geometry import box_corners
from splatlabel.models.reference.augmentation import DICE, augment
from splatlabel.models.reference.batch import MAX_BOXES, Batch, frame_of
from splatlabel.models.reference.config import MOMENTS_S, STEPS, STRIDE, Architecture
from splatlabel.models.reference.memory import Memory
from splatlabel.models.reference.network import Found, Network
from splatlabel.models.reference.objective import distillation, losses
from splatlabel.models.reference.optics import project
from splatlabel.models.reference.planner import rollout
from splatlabel.models.reference.scoring import LIMITS_M, collisions, score
from splatlabel.models.reference.seeds import Instances
from splatlabel.models.taxonomy import CLASSES
from splatlabel.storage.dataset import DriveDataset, LabelledLog
from torch.utils._python_dispatch import TorchDispatchMode

SIZE = 128, 64
TINY = Architecture(CLASSES, SIZE, "test_resnet", width=32, queries=48)
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def samples(drives):
    frames = DriveDataset([LabelledLog.of(drives[1].log, drives[1].truth)], image_size=SIZE, future_s=MOMENTS_S)
    return [frames[index] for index in range(4)]


@pytest.fixture(scope="module")
def batch(samples):
    return Batch.stack([frame_of(sample, 3) for sample in samples[2:]])


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Network(TINY).eval()


def test_a_changed_frame_keeps_its_boxes_on_their_pixels(batch):
    generator, point = torch.Generator().manual_seed(0), torch.tensor([12.0, 2.0, 1.0])
    batch = batch._replace(boxes=torch.cat([point, torch.ones(4)]).expand(2, 1, 7))
    centres = torch.stack(torch.meshgrid(*(torch.arange(side) + 0.5 for side in SIZE), indexing="xy"), -1)
    front = int(batch.ego_from_camera[0, :, 0, 2].argmax())

    def pixel(frames):
        return project(frames.boxes[..., :3], frames.intrinsics, frames.ego_from_camera)[0][:, front, 0]

    spots = (-(centres - pixel(batch)[:, None, None]).square().sum(-1) / 8).exp()
    batch = batch._replace(images=(40 + 100 * spots)[:, None, None].expand_as(batch.images))
    for _ in range(10):
        dice = 2 * torch.rand(2, DICE, generator=generator) - 1
        dice[:, 10] = 1  # no veil
        changed = augment(batch, torch.tensor([False, True]), dice)
        light = changed.images[:, front, 0] - changed.images[:, front, 0, :1, :1]
        middle = (light[..., None] * centres).sum((1, 2)) / light.sum((1, 2))[:, None]
        assert (middle - pixel(changed)).abs().max() < 0.1
        assert changed.boxes[:, 0, [1, 6]].tolist() == [[2, 1], [-2, -1]]
        assert torch.allclose(changed.ego_from_camera.det(), torch.tensor(1.0), atol=1e-4)
    dice[:, 10:] = torch.tensor([-1, 1])
    veiled = augment(batch, torch.tensor([False, True]), dice)
    assert veiled.seen[:, :, :4].all() and not veiled.seen[:, :, -2:].any()
    assert veiled.images[..., -2 * STRIDE :, :].std((3, 4)).max() < 1e-3


def test_the_status_comes_from_the_past_alone(samples):
    path = torch.tensor(MOMENTS_S)[:, None] * torch.tensor([8.0, 0, 0])
    path[:, 0] += 0.5 * 2.0 * torch.tensor(MOMENTS_S) ** 2
    path[2:] = 99
    frame = frame_of(samples[2] | {"ego_future": path}, 3)
    assert frame.status.tolist() == pytest.approx([8, 2]) and frame.ego_future_valid[0]
    assert not frame_of(samples[1], 3).ego_future_valid.any()


def test_coverage_ends_where_boxes_no_longer_fit(samples):
    boxes = torch.ones(MAX_BOXES + 50, 7)
    boxes[:, 0] = torch.linspace(5, 45, len(boxes))
    frame = frame_of(
        samples[0] | {"ignore_boxes": boxes, "ignore_labels": torch.zeros(len(boxes), dtype=torch.long)}, 4
    )
    assert frame.boxes[-1, :2].norm() <= frame.covered_range_m < 45
    assert frame.seen.any((1, 2)).tolist() == [True, True, True, False]


def _pulls(network, batch, box, weight, **changes):
    """With one labelled car: how hard the loss pushes up the car logit of its cell, and of a query that lies on it."""
    boxes = torch.tensor([box, [30.0, -25, 1, 4, 2, 1.5, 0]]).expand(2, 2, 7)
    labels = {name: getattr(batch, name)[:, :2] for name in ("velocity", "future", "future_valid")}
    category, weights = (
        torch.tensor([[0 if weight is not None else -1, -1]] * 2),
        torch.tensor([[weight or 0.0, 0]] * 2),
    )
    batch = batch._replace(boxes=boxes, category=category, weight=weights, **labels, **changes)
    with torch.no_grad():
        outputs = network(batch, Memory.empty(TINY, 2, CPU))
    cells, logits = (
        torch.zeros_like(outputs.cells.logits).requires_grad_(),
        torch.full((2, 2, 6), -1.0).requires_grad_(),
    )
    stages, still = [Instances(None, boxes, logits)] * 2, torch.zeros(2, 2, STEPS, 2)
    outputs = outputs._replace(
        cells=outputs.cells._replace(logits=cells), stages=stages, velocity=still[:, :, 0], travel=still
    )
    sum(losses(outputs, batch).values()).backward()
    front = int(batch.ego_from_camera[0, :, 0, 2].argmax())
    u, v = (project(boxes[..., :3], batch.intrinsics, batch.ego_from_camera)[0][0, front, 0] // STRIDE).long()
    return -cells.grad[0, front, v, u, 0].item(), -logits.grad[0, 0, 0].item()


def test_labels_count_by_score_and_review_boxes_not_at_all(network, batch):
    car = [15.0, 1, 0.8, 4.5, 1.9, 1.6, 0]
    sure, doubtful = _pulls(network, batch, car, 1.0), _pulls(network, batch, car, 0.8)
    assert min(sure) > 0 and doubtful == pytest.approx([0.8 * pull for pull in sure])
    assert max(_pulls(network, batch, car, None)) < 0
    assert _pulls(network, batch, car, 0.0) == (0, 0)


def test_nothing_is_learnt_outside_coverage(network, batch):
    car = [15.0, 1, 0.8, 4.5, 1.9, 1.6, 0]
    no_cars = torch.arange(6).expand(2, 6) > 0
    assert _pulls(network, batch, car, None, covered_classes=no_cars) == (0, 0)
    assert _pulls(network, batch, car, None, covered_range_m=torch.full((2,), 10.0))[1] == 0
    assert _pulls(network, batch, car, 1.0, covered_range_m=torch.full((2,), 10.0)) == (0, 0)
    assert _pulls(network, batch, car, 1.0, seen=torch.zeros_like(batch.seen))[0] == 0


def test_the_bank_holds_places_in_the_world_and_forgets_the_oldest(batch):
    first, second = (Batch.stack([frame] * 2) for frame in batch.unstack())
    logits = torch.full((2, 48, 6), -9.0)
    logits[:, 7] = 3
    seen = Instances(torch.arange(2.0)[:, None, None].expand(2, 48, 32), first.boxes[:, :48], logits)
    left = Memory.of(seen, first)
    memory = Memory.empty(TINY, 2, CPU).after(left.swapped(torch.tensor([True, False])))
    places, age_s, valid = memory.seen_from(second)
    moved = (
        second.world_from_ego[0].inverse()
        @ first.world_from_ego[0]
        @ torch.tensor([*first.boxes[0, 7, :3], 1]).double()
    )
    assert valid.sum(1).tolist() == [1, 1] and age_s[valid].tolist() == pytest.approx([0.5, 0.5], abs=1e-5)
    assert places[0, 0].tolist() == pytest.approx(moved[:2].tolist(), abs=1e-4)
    assert memory.features[:, 0, 0].tolist() == [1, 1]  # the first bank got the other viewpoint's instance
    assert not memory.seen_from(second._replace(time_s=second.time_s + 10))[2].any()
    assert memory.cleared(torch.tensor([True, False])).filled.sum(1).tolist() == [0, 1]
    nothing = Memory.of(seen._replace(logits=logits - 99), second)
    assert memory.after(nothing).filled.any() and not memory.after(nothing).after(nothing).filled.any()


def test_distillation_moves_only_the_novel_view(network, batch):
    twice = Batch.stack([batch.unstack()[0]] * 2)
    outputs = network(twice, Memory.empty(TINY, 2, CPU))
    sure = [outputs.stages[-1]._replace(logits=outputs.stages[-1].logits + 20)]
    maps = outputs.maps[:1].detach().repeat(2, 1, 1, 1, 1)
    assert distillation(outputs._replace(stages=sure, maps=maps), twice, network.keypoints) == 0
    maps[1] = maps[1].flip(-1)
    distillation(outputs._replace(stages=sure, maps=maps.requires_grad_()), twice, network.keypoints).backward()
    assert not maps.grad[0].any() and maps.grad[1].any()


def test_a_step_never_waits_for_the_host(batch):
    """Tensors on the meta device have no values, so whatever reads one fails."""

    class NoUploads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tensors = [each for each in torch.utils._pytree.tree_leaves(args) if isinstance(each, torch.Tensor)]
            assert all(each.is_meta or not each.ndim for each in tensors), function
            return function(*args, **kwargs or {})

    meta = torch.device("meta")
    network, batch = Network(TINY).to(meta), batch.to(meta)
    maps = torch.empty(2, 3, SIZE[1] // STRIDE, SIZE[0] // STRIDE, TINY.width, device=meta, requires_grad=True)
    network.encoder.forward = lambda batch: maps + network.encoder._calibration(batch).sum()
    with NoUploads():
        batch = augment(batch, batch.time_s > 0, torch.empty(2, DICE, device=meta))
        outputs = network(batch, memory := Memory.empty(TINY, 2, meta))
        (sum(losses(outputs, batch).values()) + distillation(outputs, batch, network.keypoints)).backward()
        memory.after(Memory.of(outputs.stages[-1], batch).swapped(batch.time_s > 0))
    assert maps.grad is not None


def test_a_plan_of_steady_curvature_is_an_arc():
    plan = rollout(torch.full((1, STEPS), 10.0), torch.full((1, STEPS), 0.02))[0]
    assert (plan - torch.tensor([0, 50])).norm(dim=1).tolist() == pytest.approx([50] * STEPS, abs=0.02)


def test_ap_is_the_devkits(batch):
    from nuscenes.eval.common.data_classes import EvalBoxes
    from nuscenes.eval.common.utils import center_distance
    from nuscenes.eval.detection.algo import accumulate, calc_ap
    from nuscenes.eval.detection.data_classes import DetectionBox

    torch.manual_seed(0)
    true = torch.cat(
        [torch.rand(2, MAX_BOXES, 2) * torch.tensor([15, 8]) + torch.tensor([15, -4]), torch.ones(2, MAX_BOXES, 5)], 2
    )
    category = torch.where(torch.arange(MAX_BOXES) < 40, torch.randint(2, (2, MAX_BOXES)), -1)
    rows = torch.randint(40, (60,))
    boxes, sure = true[:, rows] + 0.6 * torch.randn(2, 60, 7), torch.rand(2, 60).sort(descending=True).values
    found = Found(boxes, category[:, rows], sure, boxes[..., :2], torch.zeros(2, 60, STEPS, 2), batch.ego_future)
    ours = score(found, batch._replace(boxes=true, category=category, weight=(category >= 0).float()), CLASSES, SIZE[0])

    def listed(boxes, category, scores):
        result = EvalBoxes()
        for frame, rows in enumerate(zip(boxes.tolist(), category.tolist(), scores.tolist(), strict=True)):
            each = [
                DetectionBox(
                    str(frame), box[:3], (1, 1, 1), (1, 0, 0, 0), detection_name=CLASSES[kind], detection_score=sure
                )
                for box, kind, sure in zip(*rows, strict=True)
                if kind >= 0
            ]
            result.add_boxes(str(frame), each)
        return result

    pair = listed(true, category, true[..., 6]), listed(*found[:3])
    for name in CLASSES[:2]:
        theirs = [calc_ap(accumulate(*pair, name, center_distance, limit), 0.1, 0.1) for limit in LIMITS_M]
        assert ours["ap_by_limit"][name] == pytest.approx(theirs) and 0 < theirs[0] < theirs[-1]


def test_collisions_are_overlaps_of_footprints(batch):
    from shapely import MultiPoint

    rng, n = np.random.default_rng(0), 60
    size, place, heading = rng.uniform(0.5, 6, (n, 3)), rng.uniform(-4, 4, (n, 3)) + [5, 0, 0], rng.uniform(-1, 1, n)  # noqa: RUF005
    ahead = np.column_stack([np.cos(heading), np.sin(heading), 0 * heading])
    frames = batch._replace(
        boxes=torch.tensor(np.hstack([0 * size, size, size[:, :1]]))[:, None],
        future=torch.tensor(place)[:, None, None],
        future_valid=torch.ones(n, 1, 1, dtype=torch.bool),
    )
    egos, others = (
        box_corners(5 * ahead, np.tile([4.08, 1.84, 1], (n, 1)), heading),
        box_corners(place, size, place[:, 2]),
    )
    overlap = [
        MultiPoint(a[:, :2]).convex_hull.intersects(MultiPoint(b[:, :2]).convex_hull)
        for a, b in zip(egos, others, strict=True)
    ]
    assert collisions(torch.tensor(4 * ahead[:, None, :2]), frames)[:, 0].tolist() == overlap and 10 < sum(overlap) < 50


def test_without_memory_a_frame_stands_alone(network, batch):
    alone = Network(replace(TINY, memory=False)).eval()
    first, second = (Batch.stack([frame]) for frame in batch.unstack())
    for each, remembers in ((network, True), (alone, False)):
        memory = each.detect(first)[1]
        memory = memory._replace(filled=~memory.filled)
        features = (each(second, bank).stages[-1].features for bank in (memory, memory.cleared(torch.tensor([True]))))
        assert torch.equal(*features) != remembers
