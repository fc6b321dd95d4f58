"""What benchmarks/speed.py runs in a process of its own: the peers, the simulator, and a reader of the data set.

python benchmarks/speed_peers.py stock IMAGES | bare SOURCE OUT | dataset OUT | simulate NAME FOLDER
"""

import sys
from pathlib import Path

FLEET, SNAPSHOTS = "200 logs", "48 logs of one frame"
SIMULATED = {"one frame": (1, 1600), "40 frames": (40, 160), "400 frames": (400, 160)}  # frames, and image width


def stock(images: str) -> None:
    """DETR as its model card runs it, on all cores. Nothing is kept."""
    import PIL.Image
    import torch
    from splatlabel.pipelines.settings import Settings
    from splatlabel.storage.hub import model_folder
    from transformers import DetrForObjectDetection, DetrImageProcessor

    folder = model_folder(Settings().detector.model)
    processor, model = DetrImageProcessor.from_pretrained(folder), DetrForObjectDetection.from_pretrained(folder)
    with torch.inference_mode():
        for image in map(PIL.Image.open, sorted(Path(images).glob("CAM*/*.jpg"))):
            outputs = model(**processor(images=image, return_tensors="pt"))
            processor.post_process_object_detection(outputs, target_sizes=[image.size[::-1]])


def bare(source: str, out: str) -> None:
    """The stages of each log in turn, on all cores, with no runner and no reports."""
    from splatlabel.pipelines.plan import Plan, Request
    from splatlabel.pipelines.runners.host import Host

    host = Host()
    for job in Plan(Request(source, out, detections=f"{source}/detections.json")).steps():
        *_, outcome = job.run(host, host.scratch)
        assert outcome.status == "published"


def dataset(out: str) -> None:
    """One epoch at full size, with points."""
    from splatlabel.storage.dataset import DriveDataset

    samples = DriveDataset(out)
    for index in range(len(samples)):
        samples[index]


def simulate(name: str, folder: str) -> None:
    from splatlabel.models import sim
    from splatlabel.pipelines.demo import save_drives, save_fleet

    if name in SIMULATED:
        frames, width = SIMULATED[name]
        save_drives([sim.simulate(1_000_002, frames, image_width=width, cameras=6)], folder)
    elif name == SNAPSHOTS:
        save_drives([sim.simulate(1_000_000 + number, 1, image_width=400, cameras=6) for number in range(48)], folder)
    else:
        save_fleet(200, folder)


if __name__ == "__main__":
    {work.__name__: work for work in (stock, bare, dataset, simulate)}[sys.argv[1]](*sys.argv[2:])
