"""Times the CPU rasterizer's forward and backward pass on a fitted scene, beside a peer's.

    python benchmarks/rasterizer.py OUT [--peer MODULE:FUNCTION] [--threads N]

The peer takes a Cloud and a Camera of splatlabel.models.render, and returns a differentiable 3 x height x width image.
Both get only the Gaussians that reach the view, and a camera with its principal point in the middle.
"""

import time
from collections.abc import Callable
from pkgutil import resolve_name

import numpy as np
import torch
from shared import parser_for
from splatlabel.models.reconstruct.assets import View
from splatlabel.models.reconstruct.field import COLUMNS, cloud_of
from splatlabel.models.reconstruct.metrics import psnr
from splatlabel.models.render import Camera, Cloud, render
from splatlabel.models.render.projection import DEPTH, project
from splatlabel.pipelines.rendering import Renderer
from splatlabel.pipelines.runners.memory import keep_freed_memory

WIDTH, HEIGHT, REPEATS = 400, 225, 3


def best_time(
    draw: Callable[[Cloud, Camera], torch.Tensor], cloud: Cloud, camera: Camera
) -> tuple[float, torch.Tensor]:
    seconds = []
    for _ in range(REPEATS):
        leaves, started = Cloud(*(part.clone().requires_grad_() for part in cloud)), time.perf_counter()
        image = draw(leaves, camera)
        image.square().sum().backward()
        seconds.append(time.perf_counter() - started)
    return min(seconds), image.detach()


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("out")
    parser.add_argument("--peer")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    keep_freed_memory()
    renderer = Renderer(args.out)
    time_ns = (renderer.scene.from_ns + renderer.scene.until_ns) // 2
    painter, totals = renderer.painter(time_ns), np.zeros(2)
    field, (placements, present) = painter.field, painter.motion(time_ns)
    for name, look in painter.piece.cameras.items():
        view = View(name, time_ns, painter.route.ego_at(time_ns) @ look.ego_from_camera, look.intrinsics, 1, 1)
        intrinsics = view.resized(WIDTH, HEIGHT).intrinsics
        intrinsics[:2, 2] = WIDTH / 2, HEIGHT / 2
        camera = Camera(torch.tensor(np.linalg.inv(view.scene_from_camera)).float(), intrinsics, WIDTH, HEIGHT)
        chunks = field.in_view(camera, placements, present)
        cloud = cloud_of(field.placed(field.table[chunks].view(-1, COLUMNS), chunks, placements).detach())
        mean, scale, rotation, opacity, _ = (part.contiguous().numpy() for part in cloud)
        ellipses = project(mean, rotation, scale, opacity, rotation, camera.camera_from_scene.numpy(), camera.lens, 0.3)
        cloud = Cloud(*(part[ellipses[:, DEPTH] > 0] for part in cloud))
        seconds, image = best_time(lambda *both: render(*both).colour, cloud, camera)
        line, totals[0] = f"{name}: {len(cloud.opacity):,} Gaussians, {seconds * 1e3:.0f} ms", totals[0] + seconds
        if args.peer:
            seconds, theirs = best_time(resolve_name(args.peer), cloud, camera)
            line += f"; peer {seconds * 1e3:.0f} ms, {psnr(float((image - theirs).square().mean())):.0f} dB alike"
            totals[1] += seconds
        print(line, flush=True)
    if args.peer:
        print(f"With {args.threads} threads, the peer takes {totals[1] / totals[0]:.1f} times as long")
