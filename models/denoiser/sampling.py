"""Denoises a whole log in a few steps. After each, the slots move to their new estimate and gather evidence afresh."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from numpy import ndarray
from scipy.spatial import KDTree
from scipy.special import expit, logit

from .. import taxonomy as tax
from ..geometry import turn
from ..propose.slots import LEAST_SCORE, Draft, Slots, Surface, groups
from ..propose.upkeep import extend, merge
from ..weights import weights_path
from .anchors import ground_anchors
from .autoencoders import SHAPE_TOKENS
from .checkpoint import load_network
from .consensus import Opinions, agree, with_second_opinion
from .evidence import GIVEN, Evidence, gather_evidence
from .flow import add_noise, pure_without_lidar, sampling_levels
from .network import Latents
from .registration import BARE_BOX, register
from .windows import Packer, cut_windows

_STEPS = 3
_BATCH = {"cpu": 64, "cuda": 1024}
_FAIR_SCORE, _OVERRULED_SHARE = 0.3, 0.4
# Roads hold far more things that pass for an object than the simulator does, which lowers the odds of every box.
_ROAD_LOG_ODDS = -1.0
_SOLID = 0.5  # the opacity from which a completed Gaussian is kept


class Denoiser:
    def __init__(self, mode: Literal["joint", "boxes-only"], device: torch.device, weights: Path | None = None) -> None:
        path = weights_path(mode, weights)
        self.network, self.device, self.image_encoder = load_network(path, device), device, None
        if self.network.architecture.joint != (mode == "joint"):
            raise ValueError(f"{path} was not trained for the denoiser mode {mode!r}")
        if self.network.architecture.image_encoder:
            from .image_features import ImageEncoder  # transformers takes seconds to import

            self.image_encoder = ImageEncoder(self.network.architecture.image_encoder, device)

    def __call__(self, draft: Draft) -> Draft:
        foreign = list(draft.slots[draft.slots.category >= len(tax.CLASSES)].tracks())
        *_, (slots, surfaces) = self.trajectory(draft, starting_slots(draft))
        if self.network.architecture.simulated:
            slots = replace(slots, score=expit(logit(slots.score) + _ROAD_LOG_ODDS))
        slots = Slots.join([*slots.tracks(), *_overruled(draft.slots, slots), *foreign], slots)
        return replace(draft, slots=slots, surfaces=surfaces)

    def trajectory(self, draft: Draft, slots: Slots) -> Iterator[tuple[Slots, dict[int, Surface]]]:
        """The slots after each step, and after the last one the objects' surfaces too."""
        generator, times_s, images = torch.Generator().manual_seed(0), draft.times_s, dict[str, torch.Tensor]()
        shapes = torch.zeros(len(slots), SHAPE_TOKENS, self.network.architecture.shape_latent)  # each row's track's
        for step, sigma in enumerate(sampling_levels(_STEPS)):
            if not len(slots):
                yield slots, {}
                return
            evidence, matches = gather_evidence(draft, slots)
            if self.image_encoder:
                evidence = replace(evidence, image=self.image_encoder(draft, slots, matches, images))
            said, shapes, opacity = self._consult(evidence, slots, shapes, sigma, step, generator)
            tracks = _agreed(draft, slots, evidence, said)
            if step == _STEPS - 1:
                yield Slots.join(tracks, slots), self._surfaces(evidence, slots, shapes, opacity)
                return
            before = Slots.join(tracks, slots)
            outlines = [gaussians[:, :3] for gaussians in self._completed(shapes)] or [BARE_BOX] * len(tracks)
            tracks = register(tracks, outlines, draft.scans)
            likely = [track for track in tracks if track.score.max() > LEAST_SCORE]
            kept = [extend(track, draft.scans, times_s).trimmed() for track in likely]
            slots = merge(Slots.join(kept, slots), draft.scans, times_s)
            shapes = shapes[before.track[KDTree(before.places()).query(slots.places())[1]]]
            yield slots, {}

    @torch.inference_mode()
    def _consult(
        self,
        evidence: Evidence,
        slots: Slots,
        shapes: torch.Tensor,
        sigma: float,
        step: int,
        generator: torch.Generator,
    ) -> tuple[Opinions, Float[torch.Tensor, "tracks tokens latent"], Float[ndarray, "patches patch"]]:
        """Run the network over all windows. The estimate so far is each anchor itself, with its track's shape."""
        packer, parts, tracks = Packer(evidence), [], len(evidence.rasters)
        shape_sums = torch.zeros(tracks, *shapes.shape[1:])
        shape_weights = torch.zeros(tracks)
        opacity = np.zeros(evidence.patches.shape[:2])
        for windows in packer.batches(cut_windows(evidence, 3 * step), _BATCH.get(self.device.type, 256)):
            batch, valid = packer.pack(windows).to(self.device), windows >= 0
            category = torch.from_numpy(slots.category[windows]).to(self.device)
            boxes = self.network.box_autoencoder.encode(batch.pose.new_zeros(*windows.shape, 7), category, batch.valid)
            sigmas = pure_without_lidar(batch, torch.full((len(windows),), sigma, device=self.device))
            noisy = add_noise(Latents(boxes, shapes[windows[:, 0]].to(self.device)), sigmas, generator)
            out = self.network(batch, noisy, sigmas)
            auxiliary = out.exists, out.within_reach, out.log_std, out.velocity_mps, out.attributes
            columns = out.offset_m, *out.boxes[1:], *auxiliary
            parts.append(Opinions(windows[valid], *(column.cpu().numpy()[valid].astype(float) for column in columns)))
            weight = ((out.exists.sigmoid() / out.log_std[..., 3].exp() ** 2) * batch.valid).sum(1).cpu() + 1e-6
            track = torch.from_numpy(evidence.track[windows[:, 0]])
            shape_sums.index_add_(0, track, out.clean.shape.cpu() * weight[:, None, None])
            shape_weights.index_add_(0, track, weight)
            patch = packer.patch_rows(windows)[0]
            opacity[patch[patch >= 0]] = out.opacity.sigmoid().cpu().numpy()[patch >= 0]
        return Opinions.concatenate(parts).by_row(), shape_sums / shape_weights[:, None, None], opacity

    @torch.inference_mode()
    def _completed(self, shapes: torch.Tensor) -> list[Float[ndarray, "n 4"]]:
        """Each track's whole surface. A network that does not denoise Gaussians has none."""
        if not self.network.architecture.joint:
            return []
        decoded = self.network.shape_autoencoder.gaussians(shapes.to(self.device)).cpu().numpy()
        return [gaussians[gaussians[:, 3] > _SOLID] for gaussians in decoded]

    def _surfaces(
        self, evidence: Evidence, anchors: Slots, shapes: torch.Tensor, opacity: Float[ndarray, "patches patch"]
    ) -> dict[int, Surface]:
        if not self.network.architecture.joint:
            return {}
        surfaces = {track: Surface(gaussians, {}) for track, gaussians in enumerate(self._completed(shapes))}
        owner = np.repeat(np.arange(len(anchors)), evidence.num_patches)
        places = turn(evidence.patches[..., :3].astype(float), anchors.yaw_rad[owner, None])
        judged = np.concatenate([places + anchors.centre_m[owner, None], opacity[..., None]], -1)
        for patches in groups(owner):
            row = owner[patches[0]]
            surfaces[anchors.track[row]].judged[anchors.frame[row]] = judged[patches].reshape(-1, 4)
        return surfaces


def starting_slots(draft: Draft) -> Slots:
    """The proposals of the classes that the model knows, and the ground anchors."""
    known = draft.slots[draft.slots.category < len(tax.CLASSES)]
    return Slots.join([*known.tracks(), *ground_anchors(draft)], known)


def _agreed(draft: Draft, slots: Slots, evidence: Evidence, said: Opinions) -> list[Slots]:
    times_s, given_score = draft.times_s[slots.frame], evidence.rows[:, GIVEN].astype(float) / 2
    looked = np.isin(slots.frame, draft.given.frame) & np.isin(slots.category, draft.given.category)
    return [
        with_second_opinion(
            agree(slots[rows], said[rows], times_s[rows]), given_score[rows], looked[rows], times_s[rows]
        )
        for rows in groups(slots.track)
    ]


def _overruled(proposed: Slots, denoised: Slots) -> list[Slots]:
    """Fair proposals that the network threw out. They stay as doubts, so that no trainer learns them as background."""
    proposed, found = proposed[proposed.category < len(tax.CLASSES)], KDTree(denoised[denoised.score > 0.1].places())
    lost = found.query(proposed.places())[0] > 0.3 + 0.4 * proposed.size_m[:, 0]
    fair = proposed.score > _FAIR_SCORE
    doubts = [rows for rows in groups(proposed.track) if 2 * (lost[rows] & fair[rows]).sum() > fair[rows].sum()]
    return [replace(proposed[rows], score=proposed.score[rows] * _OVERRULED_SHARE) for rows in doubts]
