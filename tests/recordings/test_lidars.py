import numpy as np
import pytest
from splatlabel.models.geometry import transform
from splatlabel.models.sim import simulate
from splatlabel.pipelines.stages.ingest import check_captures
from splatlabel.storage.errors import BadInput
from tape import CLOUD, DRIVERS, LIVOX, PACKETS, Tape, add_sweep, cloud_message, record, skewed

POINTS = "/top/points"


@pytest.fixture(scope="module")
def truth(drive):
    """The time, mount and points of one sweep."""
    (sweep,) = drive.log.frames[2].sweeps
    return sweep.timestamp_ns, sweep.ego_from_sensor, drive.points(sweep).xyz_m[::50][:200]


@pytest.fixture
def points_of(tape, truth, played):
    """What is read of a cloud that stands in for that sweep."""

    def points_of(content, vehicle=None, frame="lidar_top"):
        cloud = tape.without(POINTS).add(POINTS, CLOUD, truth[0], frame, content)
        log = played(cloud, {"lidars": {POINTS: vehicle}})
        return log.sensors.points(log.frames[0].sweeps[0])

    return points_of


def columns(xyz_m, **more):
    return dict(zip("xyz", xyz_m.T, strict=True)) | more


@pytest.mark.parametrize("driver", DRIVERS)
def test_each_drivers_times_undo_the_vehicles_motion(driver, drive, truth, points_of):
    add_sweep(one := Tape(), drive, POINTS, "", *truth, driver)
    measured_m, offset_s = skewed(drive, *truth, DRIVERS[driver][-1])
    assert np.abs(measured_m - truth[2]).max() > 0.3
    points = points_of(one.messages[0][3])
    np.testing.assert_allclose(points.xyz_m, truth[2], atol=0.01)
    np.testing.assert_allclose(points.offset_s, offset_s, atol=2e-6)
    np.testing.assert_array_equal(points_of(one.messages[0][3], {"deskew": False}).xyz_m, measured_m)


def test_times_by_the_sensors_own_clock_start_at_the_stamp(drive, truth, points_of):
    measured_m, offset_s = skewed(drive, *truth, 0.0)
    points = points_of(cloud_message(columns(measured_m, timestamp=offset_s + 5321.7)))
    np.testing.assert_allclose(points.xyz_m, truth[2], atol=0.05)


@pytest.mark.parametrize("is_ros1", [False, True])
@pytest.mark.parametrize("frame", ["lidar_top", "lidar_top    "])  # CDR pads after the name
def test_livox_own_message(is_ros1, frame, tape, drive, truth, read, tmp_path):
    measured_m, offset_s = skewed(drive, *truth, 0.0)
    points = [columns(xyz) | {"offset_time": round(t * 1e9)} for xyz, t in zip(measured_m, offset_s, strict=True)]
    livox = tape.without(POINTS)
    for time_ns in (truth[0], truth[0] + 10**8):
        livox.add("/livox/lidar", LIVOX, time_ns, frame, {"points": points})
    log = read(livox.mcap(tmp_path / "a.mcap", is_ros1))
    np.testing.assert_allclose(log.sensors.points(log.frames[0].sweeps[0]).xyz_m, truth[2], atol=0.01)


@pytest.mark.parametrize("layout", [{"rows": 4, "padding": 10}, {"order": ">"}])
def test_layouts_and_rays_that_met_nothing(layout, truth, points_of):
    xyz_m = truth[2].astype(float)
    xyz_m[:3] = np.array([[0], [np.nan], [np.inf]])
    points = points_of(cloud_message({"intensity": np.zeros(200, "u1")} | columns(xyz_m), **layout))
    np.testing.assert_array_equal(points.xyz_m, truth[2][3:])
    assert not points.offset_s.any()


def test_a_cloud_in_the_vehicles_frame_is_seen_from_the_lidar(drive, truth, points_of):
    measured_m, offset_s = skewed(drive, *truth, 0.5)
    points = points_of(cloud_message(columns(transform(truth[1], measured_m), time=offset_s)), frame="base_link")
    np.testing.assert_allclose(points.xyz_m, truth[2], atol=0.01)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"width": 20_000_000}, "over the limit of 10,000,000"),
        ({"width": 5000}, "too few"),
        ({"width": 0}, "holds no point"),
        ({"fields": []}, "no fields x, y and z"),
        ({"point_step": 4}, "itemsize"),
        (cloud_message(columns(np.ones((50, 3), "f4"), t=np.arange(50) * 1e12)), "set its time_field, or deskew"),
    ],
)
def test_a_bad_cloud_costs_only_itself(change, cause, tape, played):
    broken = Tape(tape.messages)
    message = next(message for message in broken.messages if message[0] == POINTS)
    message[3] = message[3] | change
    (fault,) = [check.fault for check in check_captures(played(broken), None) if check.fault]
    assert cause in fault


def test_raw_packets_are_not_mistaken_for_a_rig_without_lidar(tape, truth, played):
    packets = tape.without(POINTS).add("/velodyne_packets", PACKETS, truth[0], "lidar_top", {})
    with pytest.raises(BadInput, match=r"/velodyne_packets \(velodyne_msgs/VelodyneScan\).*PointCloud2"):
        played(packets)
    assert not played(packets, {"ignore": "*_packets"}).frames[0].sweeps


def test_the_cameras_time_the_frames_once_the_lidar_has_failed(played):
    drive = simulate(2, frames=8, rate_hz=2, image_width=32, cameras=1)
    tape, failure_ns = record(drive, every=1000), drive.log.frames[3].timestamp_ns
    tape.messages = [each for each in tape.messages if each[0] != "/top/points" or each[2] < failure_ns]
    frames = played(tape).frames
    assert [(len(frame.sweeps), len(frame.images)) for frame in frames] == [(1, 1)] * 3 + [(0, 1)] * 5
    np.testing.assert_allclose(frames[-1].world_from_ego, drive.true_pose(frames[-1].timestamp_ns), atol=0.01)
    assert [len(frame.sweeps) for frame in played(tape, sampling={"sensors": "camera"}).frames] == [0] * 8
