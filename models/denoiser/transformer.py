"""A multi-modal diffusion transformer: two streams with their own weights that share one self-attention."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional as F

from .autoencoders import fourier, mlp


def _attend(query: Tensor, key: Tensor, value: Tensor, valid: Bool[Tensor, "b keys"], heads: int) -> Tensor:
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    if query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, valid[:, None, None]).transpose(1, 2).flatten(2)
    # On the CPU, the fused kernel's bfloat16 backward pass is several times slower than this.
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(2, 3) + (~valid[:, None, None] * -1e4).to(query.dtype)
    return torch.matmul(scores.softmax(-1), value).transpose(1, 2).flatten(2)


class _Stream(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = mlp(width, 2 * width, width)

    def finish(self, tokens: Tensor, attended: Tensor, scale: Tensor) -> Tensor:
        tokens = tokens + self.out(attended)
        return tokens + self.mlp(self.mlp_norm(tokens) * scale)  # type: ignore[no-any-return]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, reads_images: bool) -> None:
        super().__init__()
        self.heads, self.gaussians, self.boxes = heads, _Stream(width), _Stream(width)
        self.cross = nn.MultiheadAttention(width, heads, batch_first=True) if reads_images else None

    def forward(
        self, gaussians: Tensor, boxes: Tensor, valid: Tensor, scales: Tensor, image: Tensor, image_valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        streams, counts = (self.gaussians, self.boxes), [gaussians.shape[1], boxes.shape[1]]
        if self.cross is not None:
            both = torch.cat([gaussians, boxes], 1)
            asked = F.layer_norm(both, both.shape[-1:])
            read, _ = self.cross(asked, image, image, key_padding_mask=~image_valid, need_weights=False)
            gaussians, boxes = (both + read).split(counts, 1)
        qkv = [stream.qkv(stream.attention_norm(x)) for stream, x in zip(streams, (gaussians, boxes), strict=True)]
        query, key, value = torch.cat(qkv, 1).chunk(3, -1)
        attended = _attend(query, key, value, valid, self.heads).split(counts, 1)
        gaussians = self.gaussians.finish(gaussians, attended[0], scales[:, :1])
        return gaussians, self.boxes.finish(boxes, attended[1], scales[:, 1:])


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, heads: int, reads_images: bool) -> None:
        super().__init__()
        self.noise_level = mlp(8, 64, 4 * width)
        self.blocks = nn.ModuleList(_Block(width, heads, reads_images) for _ in range(depth))

    def forward(
        self,
        gaussians: Float[Tensor, "b g width"],
        boxes: Float[Tensor, "b s width"],
        valid: Bool[Tensor, "b g+s"],
        sigma: Float[Tensor, " b"],
        image: Float[Tensor, "b places width"],
        image_valid: Bool[Tensor, "b places"],
    ) -> tuple[Float[Tensor, "b g width"], Float[Tensor, "b s width"]]:
        """The noise level shifts each stream's tokens, and scales them in every block."""
        level = self.noise_level(fourier(sigma[:, None], (4.0, 2.0, 1.0, 0.5)))
        shifts, scales = level.unflatten(1, (4, -1)).chunk(2, 1)
        gaussians, boxes = gaussians.to(shifts.dtype) + shifts[:, :1], boxes.to(shifts.dtype) + shifts[:, 1:]
        for block in self.blocks:
            gaussians, boxes = block(gaussians, boxes, valid, 1 + scales, image, image_valid)
        return F.layer_norm(gaussians, gaussians.shape[-1:]), F.layer_norm(boxes, boxes.shape[-1:])
