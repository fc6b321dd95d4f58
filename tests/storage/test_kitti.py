import numpy as np
import PIL.Image
import pytest
from splatlabel.models.geometry import project, transform
from splatlabel.storage.digest import digest
from splatlabel.storage.errors import BadInput
from splatlabel.storage.sources import Sampling, open_source

DRIVE = "2011_09_26_drive_0042_sync"
SPEED_MPS, WALL_M, FRAMES = 20.0, 30.0, 4
AZIMUTHS = np.linspace(0.9 * np.pi, -0.9 * np.pi, 19)
PROJECTION = np.array([[50, 0, 32, 5], [0, 50, 16, 0.2], [0, 0, 1, 0.01]])
RECTIFY = np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]])
CAMERA_FROM_LIDAR = np.array([[0, -1, 0, 0.1], [0, 0, -1, -0.2], [1, 0, 0, -0.3]])


def poles():
    """World positions, on a ring around the LiDAR of frame 1."""
    return np.stack([SPEED_MPS * 0.1 + 1 + WALL_M * np.cos(AZIMUTHS), WALL_M * np.sin(AZIMUTHS), 0 * AZIMUTHS], 1)


@pytest.fixture
def kitti(tmp_path):
    """A drive due east, whose LiDAR is 1 m ahead of the IMU. Each pole is measured from where the car then is."""
    date = tmp_path / "kitti" / "2011_09_26"

    def write(name, *lines):
        (date / name).parent.mkdir(parents=True, exist_ok=True)
        (date / name).write_text("".join(f"{line}\n" for line in lines))

    def entry(name, values):
        return f"{name}: {' '.join(map(str, np.ravel(values)))}"

    write("calib_imu_to_velo.txt", "calib_time: 25-May-2012 16:47:16", entry("R", np.eye(3)), "T: -1 0 0")
    write("calib_velo_to_cam.txt", entry("R", CAMERA_FROM_LIDAR[:, :3]), entry("T", CAMERA_FROM_LIDAR[:, 3]))
    write("calib_cam_to_cam.txt", entry("R_rect_00", RECTIFY), entry("P_rect_02", PROJECTION), "S_rect_02: 64 32")
    stamps = {"oxts/timestamps": 0, "image_02/timestamps": 0.01, "velodyne_points/timestamps": 0}
    for name, offset in (
        stamps | {f"velodyne_points/timestamps_{s}": o for s, o in (("start", -0.05), ("end", 0.05))}
    ).items():
        write(f"{DRIVE}/{name}.txt", *(f"2011-09-26 13:02:{25 + i / 10 + offset:.9f}" for i in range(FRAMES)))
    for sensor in ("image_02", "velodyne_points"):
        (date / DRIVE / sensor / "data").mkdir()
    for i in range(FRAMES):
        write(f"{DRIVE}/oxts/data/{i:010}.txt", f"0 {np.degrees(SPEED_MPS * i / 10 / 6378137):.15f} 100 0 0 0 1 2 3")
        PIL.Image.new("RGB", (64, 32)).save(date / DRIVE / f"image_02/data/{i:010}.png")
        lidar_x = 1 + SPEED_MPS * (i / 10 - 0.1 * AZIMUTHS / (2 * np.pi))
        points = np.pad(poles() - lidar_x[:, None] * [1, 0, 0], ((0, 0), (0, 1)))
        points.astype("<f4").tofile(date / DRIVE / f"velodyne_points/data/{i:010}.bin")
    return date


def test_sweeps_are_corrected_for_the_motion_during_a_turn(kitti):
    log = open_source(kitti).read(DRIVE)
    (sweep,) = log.frames[1].sweeps
    points = log.sensors.points(sweep)
    np.testing.assert_allclose(transform(sweep.world_from_sensor, points.xyz_m), poles(), atol=0.02)
    np.testing.assert_allclose(points.offset_s, -0.1 * AZIMUTHS / (2 * np.pi), atol=1e-3)
    assert log.frames[1].timestamp_ns == 1317042145_100_000_000


def test_the_camera_follows_kittis_formula_at_its_own_time(kitti):
    frame = open_source(kitti).read(DRIVE).frames[-1]
    (image,), point = frame.images, np.array([12.0, 1.0, 0.5])
    expected = PROJECTION @ np.append(RECTIFY @ CAMERA_FROM_LIDAR @ np.append(point, 1), 1)
    pixel, _ = project(image.intrinsics, transform(np.linalg.inv(image.ego_from_sensor), np.add(point, [1, 0, 0])))
    assert pixel == pytest.approx(expected[:2] / expected[2])
    assert image.world_from_ego[0, 3] - frame.world_from_ego[0, 3] == pytest.approx(SPEED_MPS * 0.01, abs=1e-4)


def test_the_root_a_date_a_drive_or_s3_may_be_the_source(kitti, bucket, upload):
    for address in (kitti.parent, kitti, kitti / DRIVE, upload(kitti.parent, bucket) + f"/{kitti.name}/{DRIVE}"):
        log = open_source(address).read(DRIVE)
        assert log.sensors.pixels(log.frames[3].images[0]).shape == (32, 64, 3)


def test_text_files_saved_on_windows_read_the_same(kitti):
    clean = digest(open_source(kitti).read(DRIVE).frames)
    for path in kitti.rglob("*.txt"):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert digest(open_source(kitti).read(DRIVE).frames) == clean


def test_a_blank_stamp_is_a_dropped_sweep_and_the_camera_times_that_frame(kitti):
    for path in (kitti / DRIVE / "velodyne_points").glob("*.txt"):
        lines = path.read_text().splitlines()
        path.write_text("\n".join([lines[0], "", *lines[2:]]))
    frames = open_source(kitti).read(DRIVE).frames
    assert [len(frame.sweeps) for frame in frames] == [1, 0, 1, 1]
    assert frames[1].timestamp_ns == frames[1].images[0].timestamp_ns
    assert frames[2].sweeps[0].path.endswith("0000000002.bin")


def test_a_truncated_list_of_stamps_is_not_taken_for_a_rig_without_lidar(kitti):
    (kitti / DRIVE / "velodyne_points/timestamps.txt").write_text("")
    with pytest.raises(BadInput, match=r"velodyne_points/timestamps\.txt: has 0 lines for 4 frames"):
        open_source(kitti).read(DRIVE)


@pytest.mark.parametrize(
    ("gone", "sensors", "offset_ms", "sweeps"),
    [("", "all", 10, 0), ("data", "all", 0, 1), ("data", "camera", 0, 0), ("timestamps.txt", "all", 10, 1)],
)
def test_frames_are_timed_by_the_lidars_stamps_while_those_are_there(kitti, gone, sensors, offset_ms, sweeps):
    (kitti / DRIVE / "velodyne_points" / gone).rename(kitti / "elsewhere")
    frame = open_source(kitti, Sampling(sensors=sensors)).read(DRIVE).frames[1]
    assert (frame.timestamp_ns, len(frame.sweeps)) == (1317042145_100_000_000 + offset_ms * 10**6, sweeps)
    assert frame.world_from_ego[0, 3] == pytest.approx(SPEED_MPS * (0.1 + offset_ms / 1000), abs=1e-4)


@pytest.mark.parametrize(
    ("gone", "advice"), [(f"{DRIVE}/oxts", "the vehicle's poses"), ("calib_cam_to_cam.txt", "the cameras' intrinsics")]
)
def test_a_drive_without_poses_or_intrinsics_says_what_to_supply(kitti, gone, advice):
    (kitti / gone).rename(kitti / "elsewhere")
    with pytest.raises(BadInput, match=f"{gone}.*; supply {advice}"):
        open_source(kitti / DRIVE).read(DRIVE)


@pytest.mark.parametrize(
    "name",
    [
        "calib_cam_to_cam.txt",
        "calib_imu_to_velo.txt",
        f"{DRIVE}/oxts/timestamps.txt",
        f"{DRIVE}/oxts/data/0000000001.txt",
    ],
)
def test_damaged_text_is_read_or_refused_by_name(kitti, mutations, name):
    refused = 0
    for damaged in mutations((kitti / name).read_bytes(), 50):
        (kitti / name).write_bytes(damaged)
        try:
            frames = open_source(kitti).read(DRIVE).frames
            assert all(np.isfinite(frame.images[0].world_from_sensor).all() for frame in frames)
        except BadInput as error:
            assert ".txt" in str(error)
            refused += 1
    assert refused > 5


def test_a_real_drive_agrees_with_an_independent_conversion(real_data):
    ours, theirs = (
        open_source(real_data / name).read("2011_09_26_drive_0001_sync") for name in ("kitti", "kitti-truth")
    )
    for frame, other in zip(ours.frames, theirs.frames, strict=True):
        assert frame.timestamp_ns // 1000 == other.timestamp_ns // 1000
        np.testing.assert_allclose(frame.images[0].ego_from_sensor, other.images[0].ego_from_sensor, atol=1e-5)
        # The other conversion takes the nearest packet, up to 25 ms away, where ours interpolates.
        np.testing.assert_allclose(frame.world_from_ego, other.world_from_ego, atol=0.35)


def test_a_drives_stamp_follows_what_labeling_reads(kitti, tmp_path):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/day").symlink_to(kitti)
    stamps = []
    for name in (None, f"{DRIVE}/tracklet_labels.xml", f"{DRIVE}/oxts/data/0000000001.txt", "calib_velo_to_cam.txt"):
        if name:
            with (kitti / name).open("a") as file:
                file.write("\n")
        entry = open_source(tmp_path / "linked").entries()[DRIVE]
        stamps.append(entry.stamp)
    assert stamps[0] == stamps[1] and len(set(stamps)) == 3
    assert (str(entry.start), entry.unfinished) == ("2011-09-26", "")
    assert len(open_source(tmp_path / "linked").pending(DRIVE).read(tmp_path).frames) == FRAMES


def test_a_link_in_a_drive_cannot_lead_outside(kitti, tmp_path):
    stamps = kitti / DRIVE / "oxts/timestamps.txt"
    stamps.symlink_to(stamps.rename(tmp_path / "private.txt"))
    with pytest.raises(BadInput, match="a link leads outside"):
        open_source(kitti).read(DRIVE)
