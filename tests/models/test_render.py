"""The CPU rasterizer against gsplat's torch projection with a slow compositor, finite differences, and gsplat."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from gsplat.cuda._torch_impl import _fully_fused_projection, _quat_scale_to_covar_preci
from scipy.spatial.transform import Rotation
from splatlabel.models.geometry import pose_from
from splatlabel.models.render import Camera, Cloud, render


def scene(seed, n=150, width=70, height=45):
    """Gaussians of all sizes, some behind the camera, beside the image or nearly opaque."""
    rng = np.random.default_rng(seed)
    view = pose_from(Rotation.from_rotvec(rng.normal(0, 1, 3)), rng.normal(0, 2, 3))
    mean = (rng.uniform([-7, -4, -1], [7, 4, 12], (n, 3)) - view[:3, 3]) @ view[:3, :3]
    opacity = np.where(rng.random(n) < 0.2, 1.0, rng.random(n))
    arrays = mean, rng.lognormal(-1.2, 0.9, (n, 3)), rng.normal(size=(n, 4)), opacity, rng.random((n, 3)), view
    intrinsics = np.array([[60.0, 0, 0.45 * width], [0, 55.0, 0.55 * height], [0, 0, 1]])
    return [torch.tensor(array, dtype=torch.float32) for array in arrays], (intrinsics, width, height)


def slow(tensors, optics):
    mean, scale, rotation, opacity, rgb, view = tensors
    intrinsics, width, height = optics
    covariance = _quat_scale_to_covar_preci(rotation, scale, compute_preci=False)[0]
    camera = view[None], mean.new_tensor(intrinsics)[None], width, height
    _, centre, depth, conic, _ = _fully_fused_projection(mean, covariance, *camera, near_plane=0.2)
    pixels = torch.stack(torch.meshgrid(torch.arange(width) + 0.5, torch.arange(height) + 0.5, indexing="xy"))
    light, image, live = mean.new_ones(height, width), mean.new_zeros(5, height, width), True
    for i in depth[0].argsort()[depth[0].sort().values > 0.2]:
        (dx, dy), (a, b, c) = pixels - centre[0, i, :, None, None], conic[0, i]
        alpha = (opacity[i] * torch.exp(-(a * dx * dx + c * dy * dy) / 2 - b * dx * dy)).clamp(max=0.999)
        alpha = alpha * (alpha >= 1 / 255)
        live = live & (light * (1 - alpha) > 1e-4)
        image = image + torch.cat([rgb[i], 1 / depth[0, [i]], mean.new_ones(1)])[:, None, None] * alpha * light * live
        light = light * (1 - alpha * live)
    return image


def fast(tensors, optics):
    out = render(Cloud(*tensors[:5]), Camera(tensors[5], *optics))
    return torch.cat([out.colour, out.disparity[None], out.alpha[None]])


def with_gradients(function, tensors, optics):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    image = function(leaves, optics)
    weights = torch.randn(image.shape, generator=torch.Generator().manual_seed(0)).to(image)
    (image * weights).sum().backward()
    return [image.detach().cpu().float(), *(leaf.grad.cpu().float() for leaf in leaves)]


def assert_agree(ours, theirs, within):
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() < within * other.norm()


@pytest.mark.parametrize("seed", range(4))
def test_images_and_gradients_equal_the_slow_reference(seed):
    tensors, optics = scene(seed)
    reference = with_gradients(slow, [tensor.double() for tensor in tensors], optics)
    assert reference[0][4].mean() > 0.5
    assert_agree(with_gradients(fast, tensors, optics), reference, 1e-3)


@pytest.mark.parametrize("which", range(6))
def test_gradients_equal_finite_differences(which):
    """Broad, faint Gaussians at distinct depths keep the picture smooth: no cut-off falls in it, and no order flips."""
    torch.manual_seed(which)
    mean = torch.cat([torch.randn(6, 2) * 0.3, torch.arange(5.0, 11.0)[:, None]], 1)
    tensors = [
        mean,
        1.5 + torch.rand(6, 3),
        torch.randn(6, 4),
        0.3 + 0.3 * torch.rand(6),
        torch.rand(6, 3),
        torch.eye(4),
    ]
    optics, weights = (np.array([[40.0, 0, 10], [0, 40, 8], [0, 0, 1]]), 20, 16), torch.rand(5, 16, 20)
    direction = torch.randn(tensors[which].shape)

    def loss(step):
        moved = [tensor + step * direction if index == which else tensor for index, tensor in enumerate(tensors)]
        return (fast(moved, optics).double() * weights).sum()

    step = torch.zeros((), requires_grad=True)
    loss(step).backward()
    assert step.grad.item() == pytest.approx((loss(0.003) - loss(-0.003)).item() / 0.006, rel=0.01, abs=0.02)


def test_depth_is_that_of_the_nearest_opaque_surface():
    wall = Cloud(
        torch.tensor([[0, 0, 7.0], [0, 0, 900]]),
        torch.tensor([[50, 50, 0.01]] * 2),
        torch.eye(4)[[0, 0]],
        torch.ones(2),
        torch.ones(2, 3),
    )
    out = render(wall, Camera(torch.eye(4), np.array([[40.0, 0, 10], [0, 40, 8], [0, 0, 1]]), 20, 16))
    assert out.depth_m.numpy() == pytest.approx(7.0, rel=0.01)


def test_an_empty_cloud_is_black():
    tensors, optics = scene(0, n=0)
    assert not fast(tensors, optics).any()


def test_the_threads_do_not_change_the_result():
    tensors, optics = scene(1, n=2000, width=200, height=100)
    threads, results = torch.get_num_threads(), []
    for count in (1, 2):
        torch.set_num_threads(count)
        results.append(with_gradients(fast, tensors, optics))
    torch.set_num_threads(threads)
    assert_agree(*results, 1e-6)


def test_the_first_render_keeps_to_the_threads_that_were_asked_for():
    code = "import torch; from splatlabel.models.render.cpu import use_torch_threads as use; use(); use()"
    code += "; import numba; print(torch.get_num_threads(), numba.get_num_threads())"
    variables = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split() == ["1", "1"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="gsplat needs a GPU")
def test_gsplat_agrees():
    tensors, optics = scene(0)
    on_gpu = with_gradients(fast, [tensor.cuda() for tensor in tensors], optics)
    assert_agree(with_gradients(fast, tensors, optics), on_gpu, 5e-3)
