"""Fits one piece to its photos, a step at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ..render import Rendering, render
from .assets import Piece, View
from .cameras import LearntCamera, camera_of, develop
from .field import COLUMNS, FIRST_OBJECT, PART, Field, chunked, cloud_of, gaussians_of
from .losses import Picture, depth_error, photometric
from .motion import Motion
from .novel import shifted_views, static_depths
from .ntdnet import SIZES, NTDNet
from .optimiser import Optimiser
from .photos import Depths, Photo
from .restorer import Restore, Restorer
from .seeds import Seeder, Sweeps
from .stereo import find_ego
from .unswept import DepthModel, with_depths

_DEPTH_WEIGHT = 0.1
_RATES = {"shared": 3e-3, "own": 3e-2, "shading": 3e-3, "motion": 4e-2, "deformation": 2e-3}
# As shares of all steps: when Gaussians are split, when the restorer gets its renders, and when it mends novel views.
_GROWTH = np.linspace(0.08, 0.65, 10)
_UNDER_FITTED, _RESTORING = 0.12, (0.4, 0.6, 0.8)
_NOVEL_EVERY, _NOVEL_WEIGHT = 4, 0.5
_RESTORER_STEPS = 600  # at most


@dataclass(frozen=True)
class Recipe:
    steps: int
    gaussians: int  # at most
    novel_depth: bool = False
    restore: Restore | bool = False  # True for a restorer that is trained on this piece
    ntdnet: str = "off"
    depth_model: DepthModel | None = None  # for the photos without LiDAR


class Drawn(NamedTuple):
    picture: Picture
    rendering: Rendering
    chunks: Int[Tensor, " m"]
    rows: Float[Tensor, "n 16"]


class Fit(nn.Module):
    """The same inputs give the same fit, also if it is saved and taken up again on the way."""

    def __init__(self, seeded: Piece, photos: Sequence[Photo], sweeps: Sweeps, recipe: Recipe) -> None:
        super().__init__()
        self.route, self.names = seeded.route, list(seeded.objects)
        self.photos, self.recipe, self.done = photos, recipe, 0
        self.device, seeder = photos[0].pixels.device, Seeder(seeded, photos)
        self.mounts = {photo.view.camera: photo.ego_from_camera for photo in photos}
        self.by_name = {name: self._camera(name, seeder) for name in self.mounts}
        self.cameras = nn.ModuleList(self.by_name.values())
        self.motion = Motion(self.route, [seeded.tracks[name] for name in self.names])
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.restorer = Restorer() if recipe.restore is True else None
            self.deformation = NTDNet(*SIZES[recipe.ntdnet]) if recipe.ntdnet != "off" and recipe.restore else None
        self.to(self.device)
        needs_cloud = recipe.novel_depth or recipe.restore or not all(photo.swept for photo in photos)
        cloud = seeder.static_cloud(sweeps) if needs_cloud else np.zeros((0, 3))
        self.photos = seeder.photos = [
            photo if photo.swept else with_depths(photo, cloud, self.motion, recipe.depth_model) for photo in photos
        ]
        rows = seeder.rows(sweeps, {name: camera.body for name, camera in self.by_name.items()}, recipe.gaussians)
        self.first_count = len(rows)
        self.optimiser = Optimiser(Field(chunked(torch.from_numpy(rows).to(self.device))[0]))
        self.novel: list[tuple[Photo, View, Depths]] = []
        self.restored: list[Tensor] = []
        if recipe.novel_depth or recipe.restore:
            for photo, view in shifted_views(photos, self.route, cloud, len(photos)):
                depths = static_depths(view, cloud if recipe.novel_depth else cloud[:0], self.motion, self.device)
                self.novel.append((photo, view, depths))
        groups = {
            "shared": [camera.shared for camera in self.by_name.values()],
            "own": [state for camera in self.by_name.values() for state in camera.own],
            "shading": [camera.shading for camera in self.by_name.values()],
            "motion": list(self.motion.parameters()),
            "deformation": list(self.deformation.parameters()) if self.deformation else [],
        }
        parameters = [{"params": own, "rate": _RATES[name]} for name, own in groups.items()]
        self.adam = torch.optim.Adam(parameters, betas=(0.7, 0.99), eps=1e-10, fused=True)

    def _camera(self, name: str, seeder: Seeder) -> LearntCamera:
        own = [photo for photo in self.photos if photo.view.camera == name]
        eyes = np.array([photo.view.scene_from_camera[:3, 3] for photo in own])
        heights_m = np.maximum(eyes[:, 2] - seeder.ground_at(eyes[:, :2])[1][:, 2], 0.1)
        return LearntCamera([photo.view for photo in own], find_ego(own, heights_m.tolist()))

    def _draw(self, view: View, deformed: bool = False) -> Drawn:
        field, learnt = self.optimiser.field, self.by_name[view.camera]
        state, (placements, present) = learnt.state(view.time_ns), self.motion(view.time_ns)
        camera = camera_of(view, state)
        chunks = field.in_view(camera, placements, present)
        rows = field.table.index_select(0, chunks).view(-1, COLUMNS).requires_grad_(torch.is_grad_enabled())
        placed = field.placed(rows, chunks, placements)
        if deformed and self.deformation:
            placed = self.deformation(placed, view, self.route, self.mounts[view.camera])
        rendering = render(cloud_of(placed), camera)
        return Drawn(develop(rendering.colour, state, learnt.shading, learnt.body), rendering, chunks, rows)

    def _learn(self, drawn: Drawn, loss: Tensor, is_real: bool) -> None:
        """Cameras and objects' poses learn from real photos alone, and only those make Gaussians split."""
        progress = self.done / self.recipe.steps
        learners = self.deformation.parameters() if self.deformation else ()
        loss.backward(inputs=None if is_real else [drawn.rows, *learners])
        if drawn.rows.grad is not None:
            self.optimiser.step(drawn.chunks, drawn.rows.grad, drawn.rendering.pull * is_real, progress)
        for group in self.adam.param_groups:
            group["lr"] = group["rate"] * 0.05 ** (progress**1.5)
        self.adam.step()
        self.adam.zero_grad()

    def _is_at(self, share: float) -> bool:
        return self.done == max(int(share * self.recipe.steps), 1)

    def step(self) -> None:
        epoch, turn = divmod(self.done, len(self.photos))
        photo = self.photos[np.random.default_rng(epoch).permutation(len(self.photos))[turn]]
        drawn = self._draw(photo.view)
        loss = photometric(drawn.picture, photo.colour) + _DEPTH_WEIGHT * depth_error(drawn.rendering, photo.depths)
        self._learn(drawn, loss, True)
        if self.novel and self.done % _NOVEL_EVERY == 0 and (self.restored or self.recipe.novel_depth):
            self._novel_step(self.done // _NOVEL_EVERY % len(self.novel))
        self.done += 1
        if rounds := [number for number, share in enumerate(_GROWTH, 1) if self._is_at(share)]:
            room = self.recipe.gaussians - self.first_count
            self.optimiser.densify(self.first_count + room * rounds[-1] // len(_GROWTH))
        elif self.done % 200 == 0:
            self.optimiser.field.measure()
        if self.restorer and self._is_at(_UNDER_FITTED):
            with torch.no_grad():
                chosen = self.photos[:: len(self.photos) // 70 + 1]
                pairs = [torch.stack([self._draw(photo.view).picture, photo.colour]) for photo in chosen]
            self.restorer.learn(pairs, min(self.recipe.steps // 4 + 1, _RESTORER_STEPS), photometric)
        if self.recipe.restore and any(map(self._is_at, _RESTORING)):
            self._restore()

    def _novel_step(self, index: int) -> None:
        _, view, depths = self.novel[index]
        drawn = self._draw(view, deformed=bool(self.restored))
        loss = _DEPTH_WEIGHT * depth_error(drawn.rendering, depths)
        if self.restored:
            loss = loss + photometric(drawn.picture, self.restored[index] / 255)
        self._learn(drawn, _NOVEL_WEIGHT * loss, False)

    @torch.no_grad()
    def _restore(self) -> None:
        self.restored, restore = [], self.recipe.restore
        for photo, view, _ in self.novel:
            picture = self._draw(view, deformed=True).picture.clamp(0, 1)
            mended = restore(picture, photo.colour) if callable(restore) else self.restorer(picture[None])[0]  # type: ignore[misc]
            if mended.shape != picture.shape or not mended.isfinite().all():
                raise ValueError(f"the restorer must give a finite picture of the shape {tuple(picture.shape)}")
            self.restored.append((mended.clamp(0, 1) * 255).round().to(self.device, torch.uint8))

    def checkpoint(self) -> dict[str, Tensor]:
        tensors = {f"module/{name}": value for name, value in self.state_dict().items()}
        tensors |= {f"restored/{index}": picture for index, picture in enumerate(self.restored)}
        for index, state in self.adam.state_dict()["state"].items():
            tensors |= {f"adam/{index}/{name}": value for name, value in state.items()}
        optimiser = self.optimiser
        own = {"table": optimiser.field.table, "moments": optimiser.moments, "tally": optimiser.tally}
        return tensors | own | {"done": torch.tensor(self.done)}

    def resume(self, tensors: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        self.load_state_dict(under("module/"))
        self.restored = [tensors[f"restored/{index}"].to(self.device) for index in range(len(under("restored/")))]
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in under("adam/").items():
            state.setdefault(int(key.partition("/")[0]), {})[key.partition("/")[2]] = value
        self.adam.load_state_dict(self.adam.state_dict() | {"state": state})
        table, moments, tally = (tensors[name].to(self.device) for name in ("table", "moments", "tally"))
        self.optimiser.field, self.optimiser.moments, self.optimiser.tally = Field(table), moments, tally
        self.done = int(tensors["done"])

    def piece(self) -> Piece:
        rows = self.optimiser.field.living().cpu().numpy()
        if not np.isfinite(rows).all():
            raise ValueError("the fit gave Gaussians that are not finite")
        parts = np.split(rows, np.searchsorted(rows[:, PART], np.arange(1, FIRST_OBJECT + len(self.names))))
        ground, background, sky, *objects = map(gaussians_of, parts)
        weights = self.deformation.state_dict() if self.deformation else {}
        return Piece(
            self.route,
            ground,
            background,
            sky,
            dict(zip(self.names, objects, strict=True)),
            dict(zip(self.names, self.motion.refined(), strict=True)),
            {name: camera.look(self.mounts[name]) for name, camera in self.by_name.items()},
            {name: value.cpu().numpy() for name, value in weights.items()},
        )
