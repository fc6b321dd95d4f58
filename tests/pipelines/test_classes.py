import json

import numpy as np
import pytest
from splatlabel.models.naming import Naming
from splatlabel.pipelines.evaluation.compare import compare, judge
from splatlabel.pipelines.labeling import worker
from splatlabel.pipelines.settings import load_settings
from splatlabel.storage.errors import BadInput
from splatlabel.storage.output import Output

OURS = {"taxonomy": "acme", "rename": {"Car": "thing", "pedestrian": "thing", "bus": "car"}, "drop": "truck"}
CONE = {"traffic_cone": {"size_m": [0.4, 0.4, 0.8]}}


def test_new_names_need_no_inference_and_lead_back(archive, own_output, label, rows, cli, monkeypatch):
    def verdicts():
        output = Output(own_output)
        found = [judge(each)[0] for each in compare(output, output.current(), None)]
        return [(name, right) for each in found for name, right in zip(each.category, each.right, strict=True)]

    before, judged = rows(own_output), verdicts()
    monkeypatch.setattr(worker, "propose", None)
    assert {each.status for each in label(archive, own_output, settings={"classes": OURS}).values()} == {"published"}
    names = {"car": "thing", "pedestrian": "thing", "bus": "car"}
    expected = [(row["track_uuid"], names.get(row["category"], row["category"])) for row in before]
    assert {"car", "pedestrian"} <= {row["category"] for row in before}
    assert [(row["track_uuid"], row["category"]) for row in rows(own_output)] == [
        e for e in expected if e[1] != "truck"
    ]
    assert rows(own_output, "frames")[0]["covered_classes"] == ["thing", "car", "bicycle", "motorcycle"]
    assert verdicts() == [verdict for verdict in judged if verdict[0] != "truck"]
    version = json.loads(cli("status", own_output, "--json")[1])["logs"][0]["version"]
    assert version["lineage"]["taxonomy"].startswith("acme@") and version["accepted"]["thing"] > 0

    assert {each.status for each in label(archive, own_output, settings={"classes": OURS}).values()} == {"unchanged"}
    label(archive, own_output)
    assert rows(own_output) == before


def test_any_naming_leads_back_to_each_tracks_class():
    rng, pool = np.random.default_rng(0), ["car", "truck", "bus", "cone", "barrier"]
    for _ in range(200):
        naming = Naming(names={name: rng.choice([*pool, "other", None]) for name in rng.choice(pool, 3)})
        naming = naming.remembering((f"id of {name}", name) for name in pool)
        for name in filter(naming.published, pool):
            assert naming.standard(naming.published(name), f"id of {name}") == name
            assert naming.published(naming.standard(naming.published(name))) == naming.published(name)


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ({"rename": {"cars": "x"}}, "cars is not one of car, truck"),
        ({"rename": {"car": "x", "CAR": "y"}}, "listed twice"),
        ({"rename": {"car": None}}, "classes.rename.car: Input should be a valid string"),
        ({"rename": {"car": "a\nb"}}, "printable"),
        ({"rename": {"car": "x"}, "drop": ["Car"]}, "both renamed and dropped"),
        ({"further": {"Car": CONE["traffic_cone"]}}, "the model knows it"),
        ({"further": {"cone": {}}}, "classes.further.cone.size_m is missing"),
        ({"further": {"cone": {"size": [1, 1, 1]}}}, "a further class has size_m"),
        ({"further": CONE | {"pylon": {"size_m": [1, 1, 1], "prompts": "Traffic cone"}}}, "stands for two classes"),
        ({"further": CONE}, "detections.json: has no category traffic_cone"),
    ],
)
def test_mistakes_are_named(archive, label, tmp_path, classes, message):
    with pytest.raises(BadInput, match=message):
        label(archive, tmp_path, settings={"classes": classes})


def test_a_coco_file_supplies_a_further_class(own_archive, label, rows, labelled, tmp_path):
    """The pedestrians go in under another name, so that the truth is known."""
    text = own_archive.detections.read_text()
    own_archive.detections.write_text(text.replace('"pedestrian"', '"Road-Worker"'))
    classes = {"further": {"road_worker": {"size_m": [0.7, 0.7, 1.75]}}, "rename": {"road_worker": "worker"}}
    assert {each.trace for each in label(own_archive, tmp_path / "out", settings={"classes": classes}).values()} == {""}
    assert "worker" in rows(tmp_path / "out", "frames")[0]["covered_classes"]
    assert "worker" not in {row["category"] for row in rows(tmp_path / "out", "labels")}
    output, right, scores = Output(tmp_path / "out"), [], []
    for each in compare(output, output.current(), None):
        ours, people = (
            each.labels[each.labels.category == "road_worker"],
            each.truth[each.truth.category == "pedestrian"],
        )
        apart_m = np.linalg.norm(ours.centre_m[:, None] - people.centre_m, axis=2)
        right += ((apart_m < 1) & (ours.frame[:, None] == people.frame)).any(1).tolist()
        scores += ours.score.tolist()
    assert sum(right) >= 15 and np.mean(scores) < np.mean(right) + 0.1


@pytest.fixture(scope="module")
def tiny_open_detector(tmp_path_factory):
    """An untrained OWL-ViT, with a tokenizer that knows only letters."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    letters = [f"{letter}{end}" for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {token: number for number, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    tokenizer = hf.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=16)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    text, vision = sizes | {"vocab_size": len(vocabulary)}, sizes | {"image_size": 64, "patch_size": 16}
    network = hf.OwlViTForObjectDetection(hf.OwlViTConfig(text_config=text, vision_config=vision, projection_dim=16))
    for layer in (network.box_head.dense2, network.class_head.logit_scale, network.class_head.logit_shift):
        torch.nn.init.zeros_(layer.weight)  # each patch reports itself, with a middling score
    folder = tmp_path_factory.mktemp("tiny-open-detector")
    network.save_pretrained(folder)
    hf.OwlViTProcessor(hf.OwlViTImageProcessor(size={"height": 64, "width": 64}), tokenizer).save_pretrained(folder)
    return folder


def test_the_open_detector_is_cached_by_its_prompts(fleet, label, tiny_detector, tiny_open_detector, cli, tmp_path):
    def cached(**cone):
        further = {f"kind {letter}": {"size_m": [1, 1, 1], "prompts": letter * 3} for letter in "abcdefgh"}
        settings = {"detector": models, "classes": {"further": further | {"cone": {"size_m": [1, 1, 1]} | cone}}}
        (outcome,) = label(source.root, tmp_path / "out", settings=settings).values()
        assert (outcome.status, outcome.trace) == ("published", "")
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "out/cache").rglob("*.json")}

    source, models = fleet(1), {"model": str(tiny_detector), "open_model": str(tiny_open_detector)}
    first = cached()
    assert len(first) == 2 * 6
    entries = [entry for path in first if "kind" in str(entry := json.loads(path.read_text()))]
    assert max(box[2] for entry in entries for box in entry["xyxy_px"]) > 150  # from the last tile of 192 pixels
    assert cached(size_m=[2, 2, 2]) == first
    assert len(cached(prompts=["pylon"])) == 3 * 6
    (tmp_path / "s.yaml").write_text(json.dumps({"detector": models, "classes": {"further": CONE}}))
    assert str(tiny_open_detector) in cli("prefetch", "--config", tmp_path / "s.yaml")[1]
    assert load_settings(tmp_path / "s.yaml").classes.prompts == {"traffic_cone": ("traffic cone",)}
