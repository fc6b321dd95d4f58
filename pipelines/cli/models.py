"""`prefetch` and `pin`: which models are at hand, and which the nightly runs use."""

from argparse import ArgumentParser, Namespace

from .arguments import add_config, add_denoiser, add_out, settings_of


def add_prefetch(parser: ArgumentParser) -> None:
    add_config(parser)


def run_prefetch(args: Namespace) -> int:
    from ...storage.depth_models import pin_depth_model
    from ...storage.hub import model_folder

    settings = settings_of(args)
    if depth_model := settings.reconstruct.depth_model:
        print(f"{depth_model}: {pin_depth_model(depth_model).files_digest[:12]}")
    detector = settings.detector
    for name in (detector.model, detector.open_model) if settings.classes.further else (detector.model,):
        print(f"{name}: {model_folder(name)}")
    return 0


def add_pin(parser: ArgumentParser) -> None:
    add_out(parser)
    add_config(parser)
    add_denoiser(parser)
    parser.add_argument("--detections", metavar="COCO.json", help="if the nightly runs are given one")


def run_pin(args: Namespace) -> int:
    from ...storage.output import PIN, Output
    from ...storage.records import Pin, now
    from ..labeling.recipe import resolve_models

    output, models = Output(args.out), resolve_models(settings_of(args), bool(args.detections)).ids
    output.prepare()
    if old := output.pin():
        print(f"Was: {old.models}")
    output.store.write(PIN, Pin(models=models, time=now()).encode())
    print(f"Nightly runs label new and changed logs with {models}. Other logs stay as they are until a backfill.")
    return 0
