"""A small U-Net that learns, from one log's under-fitted renders and its photos, to mend a render."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from .losses import Picture

# A user's restorer takes a render from off the path, and the photo that the same camera took on it at that time.
Restore = Callable[[Picture, Picture], Picture]
_WIDTH, _CROP, _BATCH = 32, 64, 8


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3, 1, 1), nn.ReLU()
    )


class Restorer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = _block(12, _WIDTH)
        self.coarse = _block(_WIDTH, 2 * _WIDTH, 2)
        self.joined = _block(3 * _WIDTH, _WIDTH)
        self.out = nn.Conv2d(_WIDTH, 12, 3, 1, 1, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, pictures: Float[Tensor, "b 3 height width"]) -> Float[Tensor, "b 3 height width"]:
        height, width = pictures.shape[2:]
        padded = F.pad(pictures * 4 - 2, (0, -width % 4, 0, -height % 4), mode="replicate")
        fine = self.fine(F.pixel_unshuffle(padded, 2).contiguous(memory_format=torch.channels_last))
        joined = self.joined(torch.cat([fine, F.interpolate(self.coarse(fine), scale_factor=2.0)], 1))
        return pictures + 0.25 * F.pixel_shuffle(self.out(joined), 2)[..., :height, :width]

    def learn(
        self, pairs: Sequence[Float[Tensor, "2 3 height width"]], steps: int, loss: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """Each pair is a render and its photo."""
        generator, adam = torch.Generator().manual_seed(0), torch.optim.Adam(self.parameters(), fused=True)
        side = min(_CROP, *(length for pair in pairs for length in pair.shape[2:]))

        def pick(count: int) -> int:
            return int(torch.randint(count, (), generator=generator))

        for step in range(steps):
            chosen = [pairs[pick(len(pairs))] for _ in range(_BATCH)]
            crops = [
                pair.narrow(2, pick(pair.shape[2] - side + 1), side).narrow(3, pick(pair.shape[3] - side + 1), side)
                for pair in chosen
            ]
            renders, photos = torch.stack(crops, 1)
            adam.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 20, 1 - step / steps)
            loss(self(renders).flatten(0, 1), photos.flatten(0, 1)).backward()
            adam.step()
            adam.zero_grad()
