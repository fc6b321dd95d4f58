"""Encodings and distortion, with OpenCV as the reference."""

import json

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from splatlabel.models.geometry import project, transform
from splatlabel.pipelines.stages.ingest import check_captures, content_key
from splatlabel.storage.errors import BadInput
from splatlabel.storage.user_files.coco import CocoFile
from tape import JPEG, VIDEO, Tape, image_message, pose_times

RAW, INFO = "/cam_front/image_raw", "/cam_front/camera_info"
WIDTH, HEIGHT = 320, 200
K = np.array([[200.0, 0, 163], [0, 204, 97], [0, 0, 1]])
LENSES = {
    "plumb_bob": (K, [-0.3, 0.1, 0.002, -0.001, -0.01]),
    "rational_polynomial": (K, [0.6, 0.05, 0.001, 0.002, 0.001, 0.9, 0.2, 0.01]),
    "equidistant": (K * [[0.5, 1, 1], [1, 0.5, 1], [1, 1, 1]], [0.03, -0.01, 0.002, -0.0005]),
}
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
RGB = np.stack([40 + COLUMNS // 2, 220 - ROWS // 2, 60 + (ROWS + COLUMNS) // 8], axis=-1).astype(np.uint8)


@pytest.fixture(scope="module")
def one(tape):
    """One camera of the size above."""
    tape = tape.without("/cam_1/image_raw", "/cam_1/camera_info").changed(RAW, **image_message(RGB, "rgb8"))
    return tape.changed(INFO, width=WIDTH, height=HEIGHT, k=K, p=np.c_[K, np.zeros(3)])


def first(log):
    return log.frames[0].images[0]


def mosaic(pattern):
    channel = np.array(["rgb".index(colour) for colour in pattern]).reshape(2, 2)[ROWS % 2, COLUMNS % 2]
    return RGB[ROWS, COLUMNS, channel]


def yuv(layout):
    """By the formulas of BT.601."""
    weights = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255
    y, u, v = np.rint(RGB @ weights.T + [16, 128, 128]).astype(np.uint8).transpose(2, 0, 1)
    if layout.startswith("nv"):
        colour = np.where((layout == "nv21") == COLUMNS % 2, u, v)[::2]
        return image_message(np.vstack([y, colour]), layout) | {"height": HEIGHT}
    colour = np.where(COLUMNS % 2, v, u)
    return image_message(np.stack([y, colour] if "yuy" in layout else [colour, y], axis=-1), layout)


def compressed(extension, pixels, name):
    return {"format": name, "data": cv2.imencode(extension, pixels)[1]}


GREY = np.repeat(RGB[..., :1], 3, axis=-1)
ENCODED = {
    "rgb8 with padding": (image_message(RGB, "rgb8", padding=7), RGB),
    "bgr8": (image_message(RGB[..., ::-1], "bgr8"), RGB),
    "8UC3": (image_message(RGB[..., ::-1], "8UC3"), RGB),
    "bgra8": (image_message(RGB[..., [2, 1, 0, 0]], "bgra8"), RGB),
    "rgb16, big endian": (image_message((RGB.astype(int) * 257).astype(">u2"), "rgb16"), RGB),
    "mono8": (image_message(RGB[..., 0], "mono8"), GREY),
    "12 bits in mono16": (image_message(RGB[..., 0].astype("u2") * 16, "mono16"), GREY),
    **{p: (image_message(mosaic(p), f"bayer_{p}8"), RGB) for p in ("rggb", "bggr", "gbrg", "grbg")},
    "bayer16": (image_message(mosaic("grbg").astype("u2") * 256, "bayer_grbg16"), RGB),
    **{layout: (yuv(layout), RGB) for layout in ("yuv422", "yuv422_yuy2", "yuyv", "nv12", "nv21")},
    "jpeg": (compressed(".jpg", RGB[..., ::-1], "jpeg"), RGB),
    "png": (compressed(".png", RGB[..., ::-1], "rgb8; png compressed bgr8"), RGB),
    "jpeg with red first": (compressed(".jpg", RGB, "bgr8; jpeg compressed rgb8"), RGB),
    "png of bayer": (compressed(".png", mosaic("gbrg"), "bayer_gbrg8; png compressed "), RGB),
    "png of mono16": (compressed(".png", RGB[..., 0].astype("u2") * 256, "mono16; png compressed "), GREY),
}


def with_images(tape, content):
    tape = tape.changed(RAW, **content)
    for message in (message for message in tape.messages if message[0] == RAW and "format" in content):
        message[:2] = f"{RAW}/compressed", JPEG
    return tape


@pytest.mark.parametrize("encoding", ENCODED)
def test_encodings(encoding, one, played):
    content, expected = ENCODED[encoding]
    log = played(with_images(one, content))
    pixels = log.sensors.pixels(first(log))
    assert pixels.dtype == np.uint8 and np.abs(pixels.astype(int) - expected).max() <= 5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"format": "h264", "data": np.ones(99)}, "'h264' is not JPEG"),
        ({"width": 9000, "height": 9000}, "its CameraInfo is for 320x200"),
    ],
)
def test_unusable_cameras_are_named(content, cause, one, played):
    with pytest.raises(BadInput, match=f"{RAW}.*{cause}"):
        played(with_images(one, content))


def test_video_is_not_mistaken_for_a_rig_without_cameras(one, played):
    with pytest.raises(BadInput, match=r"only /front/ffmpeg .*supply sensor_msgs/Image"):
        played(one.without(RAW).add("/front/ffmpeg", VIDEO, 0, "cam_front", {}))


def test_the_limit_on_pixels_holds(one, played):
    with pytest.raises(BadInput, match="the limit is 64,000,000"):
        played(one.changed(RAW, width=9000, height=9000).changed(INFO, width=9000, height=9000))


def test_a_bad_image_costs_only_itself(one, played):
    tape = Tape(one.messages)
    images = [message for message in tape.messages if message[0] == RAW]
    for message, change in zip(images[1:], ({"data": np.zeros(5)}, {"encoding": "x"}, {"width": 8}), strict=False):
        message[3] = message[3] | change
    faults = [check.fault for check in check_captures(played(tape), None) if RAW in check.capture.path]
    for fault, expected in zip(faults, ["", "too few", "not supported", "calibrated for", "", ""], strict=True):
        assert expected in fault and bool(fault) == bool(expected)


def recorded_pixels(model, points):
    intrinsics, distortion = LENSES[model]
    library = cv2.fisheye if model == "equidistant" else cv2
    pixels = library.projectPoints(points[None], np.zeros(3), np.zeros(3), intrinsics, np.array(distortion))[0]
    return pixels.reshape(-1, 2)


def with_lens(tape, model):
    return tape.changed(INFO, k=LENSES[model][0], d=LENSES[model][1], distortion_model=model)


@pytest.mark.parametrize("model", LENSES)
def test_distortion_is_removed(model, one, played):
    """Each recorded pixel holds its own place, so the pinhole image shows where each of its rays was looked up."""
    places = np.stack([COLUMNS % 64 * 4, ROWS % 64 * 4, np.full_like(ROWS, 255)], axis=-1).astype(np.uint8)
    log = played(with_lens(one, model).changed(RAW, **image_message(places, "rgb8")))
    image = first(log)
    pixels = log.sensors.pixels(image)
    assert pixels.shape == (image.height, image.width, 3) and (pixels[..., 2] == 255).mean() > 0.97
    rows, columns = np.mgrid[: image.height : 5, : image.width : 5].reshape(2, -1)
    expected = recorded_pixels(model, np.c_[columns, rows, np.ones(len(rows))] @ np.linalg.inv(image.intrinsics).T)
    is_clear = (expected % 64 < 63).all(axis=1) & (pixels[rows, columns, 2] == 255)
    assert np.abs(pixels[rows, columns, :2] / 4 - expected % 64)[is_clear].max() < 0.2
    if model == "equidistant":
        assert np.degrees(np.arctan(image.width / 2 / image.intrinsics[0, 0])) == pytest.approx(60, abs=0.5)
    else:  # nothing of the field of view is given up
        assert expected[:, 0].min() < 2 and expected[:, 0].max() > WIDTH - 6
    assert (image.lens.model, list(image.lens.coefficients)) == (model, LENSES[model][1])


@pytest.mark.parametrize("model", LENSES)
def test_a_users_boxes_are_drawn_on_the_recorded_image(model, one, played, tmp_path):
    log = played(with_lens(one, model))
    image, angle = first(log), np.linspace(0, 2 * np.pi, 99)
    outline = np.c_[5 + np.cos(angle), 1 + np.sin(angle), np.full(99, 10.0)]
    drawn, expected = recorded_pixels(model, outline), project(image.intrinsics, outline)[0]
    box = {"image_id": 1, "category_id": 1, "bbox": [*drawn.min(axis=0), *np.ptp(drawn, axis=0)]}
    listed = {"id": 1, "file_name": image.path, "width": WIDTH, "height": HEIGHT}
    content = {"images": [listed], "categories": [{"id": 1, "name": "car"}], "annotations": [box]}
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    found = CocoFile(tmp_path / "boxes.json", list).for_log(log)[image.path]
    np.testing.assert_allclose(found.xyxy_px[0], [*expected.min(axis=0), *expected.max(axis=0)], atol=0.5)


def test_cached_detections_follow_the_calibration(one, played):
    tapes = one, with_lens(one, "plumb_bob"), with_lens(one, "rational_polynomial")
    assert len({content_key(first(played(tape)), "same bytes") for tape in tapes}) == 3


@pytest.mark.parametrize("is_rectified", [False, True])
def test_a_stereo_pair_in_one_frame(is_rectified, one, played):
    distortion, baseline = np.array(LENSES["plumb_bob"][1]), np.array([[-0.3, 0.01, 0.02]])
    right_from_left = Rotation.from_rotvec([0.01, 0.03, -0.02]).as_matrix()
    turns_and_projections = cv2.stereoRectify(
        K, distortion, K, distortion, (WIDTH, HEIGHT), right_from_left, baseline.T
    )
    tape, point = one, np.array([[1.0, 0.5, 6.0]])
    for index, side in enumerate(("left", "right")):
        turn, projection = turns_and_projections[index], turns_and_projections[index + 2]
        tape = tape.changed(RAW, f"/{side}/image_{'rect' if is_rectified else 'raw'}", keep=True)
        tape = tape.changed(INFO, f"/{side}/camera_info", keep=True, d=distortion, r=turn, p=projection)
    ego_from_left = first(played(one)).ego_from_sensor
    left, right = played(tape.without(RAW, INFO)).frames[0].images
    for index, (image, seen) in enumerate(((left, point), (right, point @ right_from_left.T + baseline))):
        ours = transform(np.linalg.inv(image.ego_from_sensor) @ ego_from_left, point @ turns_and_projections[0].T)
        np.testing.assert_allclose(ours, seen @ turns_and_projections[index].T if is_rectified else seen, atol=1e-6)
        assert (image.lens is None) == is_rectified
        if is_rectified:
            np.testing.assert_allclose(image.intrinsics, turns_and_projections[index + 2][:, :3])


def test_what_converters_of_kitti_write(one, played):
    """The frame is the rectified camera's own, although R and the baseline are filled in."""
    stereo = {"r": Rotation.from_rotvec([0.01, 0, 0.01]).as_matrix(), "p": np.c_[K, [45, 0.2, 0.003]]}
    plain, image = first(played(one)), first(played(one.changed(INFO, **stereo)))
    np.testing.assert_array_equal(image.ego_from_sensor, plain.ego_from_sensor)
    uncropped = one.changed(INFO, k=K + np.array([[0, 0, 30], [0, 0, 25], [0, 0, 0]]), d=LENSES["plumb_bob"][1])
    with pytest.raises(BadInput, match="set its rectified to true or false"):
        played(uncropped)
    image = first(played(uncropped, {"cameras": {RAW: {"rectified": True}}}))
    assert image.lens is None and (image.intrinsics == K).all()


def test_binning_and_a_region_of_interest(one, played):
    whole = np.array([[400, 0, 426], [0, 408, 244], [0, 0, 1]])
    region = {"x_offset": 100, "y_offset": 50, "width": 640, "height": 400}
    tape = one.changed(INFO, width=800, height=600, k=whole, binning_x=2, binning_y=2, roi=region)
    np.testing.assert_allclose(first(played(tape)).intrinsics, K)


def test_a_camera_frame_with_x_forward_is_turned(one, drive, played):
    expected = first(played(one)).ego_from_sensor
    body = np.eye(4)
    body[:3] = np.c_[expected[:3, 2], -expected[:3, 0], -expected[:3, 1], expected[:3, 3]]
    tape = one.changed(RAW, frame="/camera_link").transform(pose_times(drive)[0], "base_link", "camera_link", body)
    np.testing.assert_allclose(first(played(tape)).ego_from_sensor, expected, atol=1e-9)


def test_missing_intrinsics_come_from_the_vehicle_file(one, played):
    uncalibrated = one.changed(INFO, k=np.zeros(9), p=np.zeros(12))
    with pytest.raises(BadInput, match=f"{RAW}: has no intrinsics.*vehicle file"):
        played(uncalibrated)
    given = {"intrinsics": [200, 204, 163, 97], "distortion_model": "plumb_bob", "distortion": LENSES["plumb_bob"][1]}
    ours, expected = first(played(uncalibrated, {"cameras": {RAW: given}})), first(played(with_lens(one, "plumb_bob")))
    assert content_key(ours, "") == content_key(expected, "") != ""
