from pathlib import Path

import pytest
from splatlabel.pipelines.settings import Settings, load_settings, setting_fields
from splatlabel.storage.errors import BadInput


@pytest.fixture
def load(tmp_path):
    def load(text, *args):
        (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(tmp_path / "s.yaml", *args)

    return load


def test_the_file_beats_the_preset_and_the_command_line_beats_both(load):
    text = "\ufeffdetector:\r\n  max_rate_hz: 3\r\n\r\ndenoiser: {mode: off}\r\nsource_name: 010\r\nfilter:\r\n"
    settings = load(text, "fast", {"denoiser": {"mode": None}})
    assert (settings.detector.max_rate_hz, settings.sampling.frame_rate_hz) == (3, 0)
    assert (settings.denoiser.mode, settings.source_name) == ("off", "010")
    assert load(text, "fast", {"denoiser": {"mode": "joint"}}).denoiser.mode == "joint"
    assert load("# nothing\n") == Settings()


def test_paths_start_from_the_file(load, tmp_path):
    settings = load("filter: {calibration: ours.json}\ndetector: {model: some/model}")
    assert (settings.filter.calibration, settings.detector.model) == (str(tmp_path / "ours.json"), "some/model")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filter: {treshold: 0.5}", "filter.treshold is not a setting; the nearest is filter.threshold"),
        ("threshold: 0.5", "the nearest is filter.threshold"),
        ("Filter: {floor: 0.5}", "the nearest is filter$"),
        ("filter: {threshold: 70}", "filter.threshold: Input should be less than or equal to 1"),
        ("filter: {floor: 0.2}\nfilter: {threshold: 0.5}", "filter is set twice"),
        ("a: &a [1]\nb: [*a, *a]", "aliases are not supported"),
        ("- a", "lines of"),
        pytest.param("a: " + "[" * 3000, "nested too deeply", id="deep"),
        pytest.param("#" * 70_000, "over the limit", id="large"),
    ],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(BadInput, match=rf"s\.yaml.*{message}"):
        load(text)


def test_damaged_settings_are_read_or_refused(load, mutations):
    refused = 0
    for damaged in mutations(b"filter:\n  threshold: 0.5\nsampling:\n  cameras: [A, B]\ncompute: {workers: 2}\n", 80):
        try:
            assert isinstance(load(damaged), Settings)
        except BadInput:
            refused += 1
    assert refused > 20


def test_every_setting_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    assert [name for name in setting_fields() if f"`{name}`" not in page] == []
