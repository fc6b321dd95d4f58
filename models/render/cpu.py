"""The numba rasterizer as a torch function."""

from typing import Any

import numba
import torch
from torch import Tensor

from .compositing import bin_into_tiles, composite, composite_backward, near_to_far
from .projection import Lens, project, project_backward


def use_torch_threads() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # numba, as it starts, sets the OpenMP that the two share to all cores
        torch.set_num_threads(threads)


class Rasterize(torch.autograd.Function):
    """Takes the lens, the blur, a tensor to receive the pull, and then the arrays of `project`."""

    @staticmethod
    def forward(ctx: Any, lens: Lens, blur_px2: float, pull: Tensor, *tensors: Tensor) -> Tensor:
        use_torch_threads()
        arrays = [tensor.detach().float().contiguous().numpy() for tensor in tensors]
        ellipses = project(*arrays, lens, blur_px2)
        order = near_to_far(ellipses)
        ordered = ellipses.take(order, 0)
        tiles = ordered, *bin_into_tiles(ordered, *lens[4:])
        image = torch.from_numpy(composite(*tiles, *lens[4:]))
        ctx.state = lens, pull, arrays, ellipses, order, tiles
        ctx.save_for_backward(image)
        return image

    @staticmethod
    def backward(ctx: Any, of_image: Tensor) -> tuple[Tensor | None, ...]:
        lens, pull, (mean, rotation, scale, _, _, view), ellipses, order, tiles = ctx.state
        grad = composite_backward(*tiles, ctx.saved_tensors[0].detach().numpy(), of_image.contiguous().numpy())
        *gradients, of_view, pulled = project_backward(mean, rotation, scale, view, lens, ellipses, order, grad)
        pull.copy_(torch.from_numpy(pulled))
        return None, None, None, *map(torch.from_numpy, (*gradients, of_view.sum(0)))
