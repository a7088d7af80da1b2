"""What may be given as SRC or MODEL, and what one is told about the rest."""

import pytest

from modelstage import ModelstageError
from modelstage.stores.sources import parse_source


@pytest.mark.parametrize(
    "form",
    [
        "{root}/my model",
        "{root}//other/../my model/",
        ' "{root}/my model"\r\n',
        "my model",
        "./my model/.",
        "~/my model",
        "file://{root}/my%20model",
        "FILE://localhost{root}/my model/",
        "file:{root}/my model",
    ],
)
def test_a_folder_may_be_written_in_any_usual_way(form, home, monkeypatch):
    (home / "my model").mkdir()
    monkeypatch.chdir(home)
    location = parse_source(form.format(root=home))
    assert (location.path, str(location), location.name) == (
        home / "my model",
        f"file://{home}/my%20model",
        "my model",
    )


def test_two_dots_after_a_link_lead_where_the_shell_would_go(tmp_path):
    (tmp_path / "releases" / "v1").mkdir(parents=True)
    (tmp_path / "current").symlink_to("releases/v1")
    assert parse_source(f"{tmp_path}/current/../v2").path == tmp_path / "releases" / "v2"


@pytest.mark.parametrize("name", ["100%25", "a#b?c", "é ", "$(x)'"])
def test_the_recorded_source_names_the_same_folder_again(name, tmp_path):
    location = parse_source(f"{tmp_path}/{name}/")
    assert parse_source(str(location)).path == tmp_path / name


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("meta-llama/Llama-3.1-8B", "hf download"),
        ("org/name:Q4_K_M", "hf download"),
        ("gpt2", "hf download"),
        ("hf://Qwen/Qwen3-8B", "modelstage push hf://"),
        ("https://huggingface.co/Qwen/Qwen3-8B", "hf download"),
        ("gs://bucket/model", "--endpoint-url https://storage.googleapis.com"),
        ("pvc://claim/model", "Mount it"),
        ("file://mnt/models", "three slashes"),
        ("bucket/org/model", "Write s3://BUCKET/FOLDER"),
        ("/models/\udcff", "Write s3://BUCKET/FOLDER"),
        ("file:///models/%00", "three slashes"),
    ],
    ids=ascii,
)
def test_anything_else_is_told_what_to_do_instead(text, advice):
    with pytest.raises(ModelstageError, match=r"^bad_source") as caught:
        parse_source(text)
    assert advice in caught.value.remedy
