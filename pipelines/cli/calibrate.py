"""`calibrate`."""

from argparse import ArgumentParser, Namespace

from ...storage.store import open_store
from .arguments import add_logs, add_out, address, number


def add_calibrate(parser: ArgumentParser) -> None:
    add_out(parser)
    step = parser.add_mutually_exclusive_group(required=True)
    step.add_argument("--draw", type=number(int, 1), metavar="N", help="write N random frames to audit")
    step.add_argument("--audit", type=address, metavar="DIR", help="fit to the verdicts in a drawn folder")
    step.add_argument("--truth", type=address, metavar="TABLES", help="fit to annotated nuScenes tables")
    step.add_argument("--reviewed", action="store_true", help="fit to the frames that reviewers have corrected in full")
    parser.add_argument("--to", type=address, required=True, help="the folder to draw into, or the file to write")
    parser.add_argument("--precision", type=number(float, 0, 1), default=0.95, help="to aim at; default: %(default)s")
    parser.add_argument("--frames", type=number(int, 1), metavar="N", help="with --truth, use only N random frames")
    parser.add_argument("--seed", type=number(int, 0), default=0, help="of the random choice of frames")
    parser.add_argument("--source", type=address, help="with --draw, where the source is now if it has moved")
    add_logs(parser)


def run_calibrate(args: Namespace) -> int:
    from ...storage.output import Output
    from ...storage.user_files.audit import SHEET
    from ..evaluation.calibrate import (
        audit_from_reviews,
        audit_from_sheet,
        audit_from_truth,
        draw_frames,
        save_calibration,
    )

    output = Output(args.out)
    if args.draw:
        folder = open_store(args.to)
        draw = draw_frames(output, output.current(args.log), args.draw, args.seed, folder, args.source)
        print(f"Drew {len(draw.frames)} frames with {sum(len(frame.boxes) for frame in draw.frames)} boxes.")
        print(
            f"In {folder.url(SHEET)}, answer yes or no: is a real object of that class centred within 1 m of the box?"
        )
        return 0
    if args.audit:
        audit = audit_from_sheet(open_store(args.audit))
    elif args.reviewed:
        audit = audit_from_reviews(output, output.current(args.log))
    else:
        audit = audit_from_truth(output, output.current(args.log), args.truth, args.frames, args.seed)
    file = save_calibration(audit, args.precision, args.to)
    threshold = file.calibration.threshold
    accepted = file.calibration(audit.raw_score) >= threshold
    print(f"Calibration {file.calibration.name}, from {file.audited_boxes} boxes in {file.audited_frames} frames.")
    print(f"Threshold {threshold:.3f} accepts {accepted.sum()} of them, {audit.right[accepted].sum()} rightly.")
    print(f"To use it, set filter.calibration to {args.to} and label again.")
    return 0
