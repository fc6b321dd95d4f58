"""The quicker convolutions, against PyTorch's and timm's own."""

from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from splatlabel.models.convolutions import InPlaceBottleneck, Winograd, quicken
from splatlabel.models.detector import Detector
from torch import nn
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessor


@pytest.mark.parametrize("seed", range(12))
@torch.inference_mode()
def test_winograd_gives_the_convolution_at_any_size(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    conv = nn.Conv2d(*rng.integers(64, 80, 2).tolist(), 3, padding=1)
    maps = torch.randn(1 + seed % 3, conv.in_channels, *rng.integers(1, 6 if seed < 4 else 70, 2).tolist())
    torch.testing.assert_close(Winograd(conv)(maps), conv(maps), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_are_left(options):
    network = nn.Sequential(nn.Conv2d(64, 64, 3, **{"padding": 1} | options), nn.Conv2d(64, 64, 3, padding=1))
    quicken(network)
    assert list(map(type, network)) == [nn.Conv2d, Winograd]


@torch.inference_mode()
def test_every_stage_of_a_resnet_stays_as_it_was():
    torch.manual_seed(0)
    stock = timm.create_model("resnet26", features_only=True, norm_layer=nn.Identity, zero_init_last=False).eval()
    for conv in (part for part in stock.modules() if isinstance(part, nn.Conv2d)):
        conv.bias = nn.Parameter(torch.randn(conv.out_channels))
    quicken(quick := deepcopy(stock))
    assert sum(isinstance(part, InPlaceBottleneck) for part in quick.modules()) == 8
    images = torch.randn(2, 3, 45, 70).contiguous(memory_format=torch.channels_last)
    for ours, theirs in zip(quick(images), stock(images), strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@torch.inference_mode()
def test_the_detector_in_float32_gives_what_transformers_gives(tmp_path, monkeypatch):
    torch.manual_seed(0)
    backbone = {"model_type": "timm_backbone", "backbone": "resnet26", "out_indices": [1, 2, 3, 4]}
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
    config = DetrConfig(backbone_config=backbone, num_queries=3, id2label={0: "car", 1: "person"}, **sizes)
    stock = DetrForObjectDetection(config).eval()
    for name, buffer in stock.model.backbone.named_buffers():
        buffer.uniform_(0.5, 1.0) if name.endswith(("weight", "running_var")) else buffer.normal_(0, 0.1)
    stock.save_pretrained(tmp_path)
    DetrImageProcessor().save_pretrained(tmp_path)
    monkeypatch.setattr("splatlabel.models.detector.fast_dtype", lambda _: torch.float32)
    network, images = Detector(str(tmp_path), torch.device("cpu")).network, torch.randn(1, 3, 70, 100)
    assert {InPlaceBottleneck, Winograd} <= set(map(type, network.modules()))
    ours, theirs = (each(images).encoder_last_hidden_state for each in (network, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
