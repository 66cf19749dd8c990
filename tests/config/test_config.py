import dataclasses
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from support import ROOT, cli, python

from profiler import ConfigError, ProfilerConfig, load_config
from profiler.config.schema import DynamicParam, StaticParam

CLEAN = (
    "profile:\n  ranks: [0, 2]\n  static_param:\n    level: level2\n    with_cpu: true\n    start_step: 10\n    "
    "end_step: 1000\n"
)
BLOCK = {"ranks": [0, 2], "static_param": {"level": "level2", "end_step": 1000}}
EXPECTED = ProfilerConfig(ranks=(0, 2), static_param=StaticParam(level="level2", end_step=1000))
TRAINING = "a: &x {lr: 1}\nb: &x [2]\nc: !include other.yaml\nd: ${missing.key}\ne: ${unclosed\nf: *nowhere\nf: 2\n"


def load_text(text, overrides=()):
    Path("config.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
    return load_config("config.yaml", overrides)


@pytest.mark.parametrize(
    "source",
    [
        BLOCK,
        {"profile": BLOCK, "model": {"width": 3}},
        {"tools": {"profile": BLOCK, "sorafeature": {}}},
        {**BLOCK, "optimizer": {"lr": 1}},
        OmegaConf.create(
            {
                "last": 1000,
                "profile": {**BLOCK, "static_param": {"level": "level2", "end_step": "${last}"}},
                "x": "${nope}",
            }
        ),
        OmegaConf.create({"tools": {"profile": BLOCK}}).tools.profile,
        SimpleNamespace(ranks=[0, 2], static_param=SimpleNamespace(level="level2", end_step=1000), lr=0.1),
        SimpleNamespace(tools=SimpleNamespace(profile=BLOCK)),
        EXPECTED,
    ],
)
def test_every_kind_of_source_gives_the_same_config(source):
    assert load_config(source) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("level2", "Level2").replace("true", '"True"').replace(": 10\n", ': "10"\n'),
        CLEAN.replace("1000", "1e3").replace("[0, 2]", "0,2").replace(": 10\n", ": 010\n"),
        CLEAN + "  monitor:\n  dynamic_param: {}\n",
        TRAINING + CLEAN,
        "base: &base {level: level2, end_step: 5}\nprofile: {ranks: '0, 2', static_param: {<<: *base, end_step: 1000}}",
        "train: {last: 1000}\n"
        + CLEAN.replace("1000", "${train.last}").replace("level2", "${oc.env:NO_SUCH,'level2'}"),
        json.dumps({"profile": BLOCK}, indent="\t").encode("utf-8-sig"),
    ],
)
def test_files_as_people_save_them(text):
    assert load_text(text) == EXPECTED


@pytest.mark.parametrize("text", ["", "profile:\n", "{}", "# nothing\n"])
def test_an_empty_block_is_the_defaults(text):
    assert load_text(text) == ProfilerConfig()


def test_environment_overrides_and_paths(monkeypatch):
    monkeypatch.setenv("WHERE", "größe")
    config = load_text(
        "static_param:\n  save_path: ~/${oc.env:WHERE}/轨迹", ["profile.ranks=0-2,8", "static_param.end_step=20"]
    )
    assert config.static_param.save_path == os.path.expanduser("~/größe/轨迹")
    assert config.dynamic_param.config_path == os.path.expanduser("~/größe/轨迹/control")
    assert (config.ranks, config.static_param.end_step) == ((0, 1, 2, 8), 20)
    monkeypatch.setenv("PROFILER_CONFIG", "config.yaml")
    assert load_config().static_param.save_path == config.static_param.save_path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("${oc.env:${name},fallback}", "chosen"),
        ("${oc.env:NO_${name},fallback}", "fallback"),
        ("${oc.env:NO_SUCH,größe (1.10),b}/x", "größe (1.10),b/x"),
        ("${oc.env:NO_SUCH,a/${name}}", "a/WHERE"),
        ("${oc.env:WHERE,${oc.env:NO_SUCH}}", "chosen"),
        ("${places.${name}}", "nested"),
        ("${oc.env:WHERE,'${oc.env:U,${oc.env:V}}'}", "chosen"),
        ("${oc.env: NO-SUCH, 2024_01.10}/${oc.env:NO_${name},bob's/{rank}}", "2024_01.10/bob's/{rank}"),
        ("${oc.env:'NO_SUCH','a}b'}/${oc.env:NO_SUCH,'null'}", "a}b/null"),
        ("${..name}/${list[1]}/\\${name}", "WHERE/b/${name}"),
    ],
)
def test_interpolation(monkeypatch, text, expected):
    monkeypatch.setenv("WHERE", "chosen")
    document = {"name": "WHERE", "places": {"WHERE": "nested"}, "list": ["a", "b"], "static_param": {"save_path": text}}
    assert load_text(json.dumps(document)).static_param.save_path == expected


@pytest.mark.parametrize("text", ["${mark:1}", "${${name}:1}", "${oc.env:NO_SUCH,${mark:1}}", "${other}"])
def test_a_file_cannot_call_a_resolver_that_the_program_registered(text):
    calls = []
    OmegaConf.register_new_resolver("mark", calls.append, replace=True)
    with pytest.raises(ConfigError, match="never runs code"):
        load_text(json.dumps({"name": "mark", "other": "${mark:2}", "static_param": {"save_path": text}}))
    assert not calls


def test_the_control_folder_follows_save_path_however_the_config_is_made():
    built = ProfilerConfig(static_param=StaticParam(save_path="/shared/x"), dynamic_param=DynamicParam(max_steps=100))
    assert built == load_config(built) == load_config({"static_param": {"save_path": "/shared/x"}})
    assert built.dynamic_param.config_path == "/shared/x/control"
    moved = ProfilerConfig(static_param=StaticParam(save_path="y"), dynamic_param=DynamicParam(**vars(DynamicParam())))
    assert moved == load_config(built, ["static_param.save_path=y"]) and moved.dynamic_param.config_path == "y/control"
    chosen = dataclasses.replace(built, dynamic_param=DynamicParam("./profiling/control"))
    assert load_config(chosen).dynamic_param.config_path == "./profiling/control"


def test_levels_decide_unless_told():
    def recorded(**options):
        found = load_config({"static_param": options}).static_param
        return found.shapes, found.memory, found.stacks

    assert recorded(level="level0") == (False, False, False)
    assert recorded(level="level1") == (True, False, False)
    assert recorded(level="level2", with_stack=False) == (True, True, False)
    assert recorded(level="level0", aic_metrics_type="ArithmeticUtilization") == (True, False, False)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
DOUBLING = "a0: x\n" + "".join(f"a{n}: ${{a{n - 1}}}${{a{n - 1}}}\n" for n in range(1, 30))
REFUSALS = {
    "profile: {static_param: {strat_step: 1}}": "strat_step.*Did you mean start_step",
    "profiel: {ranks: 0}": "Did you mean profile",
    "profile: {start_step: 1}": "Move it under static_param",
    "start_step: 1": "Move it under static_param",
    "model: {width: 1}": "No profiler settings",
    "profile: {ranks: 0, ranks: 1}": "profile.ranks is given twice",
    '{"profile": {"enable": true, "enable": false}}': "enable is given twice",
    "profile: {}\ntools: {profile: {}}": "Both profile and tools.profile",
    "static_param: {start_step: 5, end_step: 5}": r"end_step \(5\) must be after start_step",
    "static_param: {level: level9}": "static_param.level cannot be 'level9': use one of level0",
    "static_param: {start_step: 1.5}": "whole number",
    "static_param: {start_step: -1}": "0 or more",
    "static_param: {end_step: 15, every: 2}": "overlap",
    "profile: {schedule: {wait: 1, active: 2}}": "profile.schedule.*start_step is the first recorded step",
    "static_param: {wait_steps: 1, warmup_steps: 1}": "wait_steps.*end_step is start_step . active",
    "wait: 1\nactive: 3\nrepeat: 1": "No profiler settings.*Of `wait`.*start_step",
    "static_param: {output_dir: x}": "Our name for it is static_param.save_path",
    "static_param: {save_path: 'a${b'}": "never closed",
    "b: [1]\nstatic_param: {save_path: 'a${b}'}": "a block or a list into text",
    "monitor: {slow_factor: 1}": "use a number above 1",
    "monitor: {hang_seconds: inf}": "use a number",
    "static_param: {repeat: 2}": "needs static_param.every",
    "static_param: {save_path: '${oc.env:NO_SUCH}'}": "NO_SUCH, which is not set",
    "static_param: {save_path: '${eval:1}'}": "never runs code",
    "static_param: {save_path: '${static_param.save_path}'}": "refers to itself",
    "profile: !!python/object/apply:os.mkdir [ran]": "never runs code",
    "profile: true": "must be a block",
    "enable: maybe": "true or false",
    "ranks: [3-1]": "ranks cannot be",
    "ranks: []": "ranks cannot be",
    "ranks: [0\n": "Not valid YAML.*line",
    "a: " + "[" * 5000 + "]" * 5000: "nested deeper",
    '{"a": ' + "[" * 5000 + "]" * 5000 + "}": "nested deeper",
    "#" * 2_000_000: "larger than the limit",
    BOMB: "aliases expand",
    DOUBLING + "static_param: {save_path: '${a29}'}": "look-ups",
}


@pytest.mark.parametrize(("text", "message"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_refusals_name_the_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        load_text(text)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("overrides", "blamed"),
    [
        (["static_param.level=level9"], "The override 'static_param.level=level9': static_param.level cannot be"),
        (["ranks=0", "rank=1"], "The override 'rank=1': Unknown key"),
        (["strict"], "The override 'strict': It is not key=value"),
        (["static_param.start_step=2000", "ranks=0"], "The override 'static_param.start_step=2000': static_param.end"),
        (["static_param.save_path=s3://key:hunter2@b"], "The override 'static_param.save_path=s3://***@b'"),
    ],
)
def test_a_bad_override_is_blamed_and_not_the_file(overrides, blamed):
    with pytest.raises(ConfigError) as refusal:
        load_text(CLEAN, overrides)
    assert str(refusal.value).startswith(blamed)


def test_a_files_own_fault_is_blamed_on_it_unless_an_override_puts_it_right():
    with pytest.raises(ConfigError, match=r"^config\.yaml: static_param\.end_step"):
        load_text("static_param: {start_step: 20}", ["ranks=0"])
    assert load_text("static_param: {start_step: 20}", ["static_param.end_step=22"]).static_param.end_step == 22


def test_torchs_schedule_beside_our_keys_is_not_ignored_in_silence(caplog):
    assert load_text("enable: true\nschedule: {wait: 5, active: 2}") == ProfilerConfig()
    assert "ignores wait and active" in caplog.text


def test_credentials_in_a_url_are_refused_and_not_repeated():
    with pytest.raises(ValueError, match="credentials") as refusal:
        load_config({"static_param": {"save_path": "s3://key:hunter2@bucket/x"}})
    assert "hunter2" not in str(refusal.value)


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(CLEAN)), st.sampled_from([*"{}[]:,&*!$'\"\n\t -#?\0", "${", "<<: ", "---\n", "é"])
        ),
        max_size=5,
    )
)
def test_any_typo_gives_a_config_or_a_config_error(edits):
    text = CLEAN
    for position, insertion in edits:
        text = text[:position] + insertion + text[position:]
    try:
        assert isinstance(load_text(text), ProfilerConfig)
    except ConfigError as error:
        assert str(error).startswith("config.yaml: ")


@pytest.mark.parametrize(
    "path", sorted(set((ROOT / "configs").iterdir()) - {ROOT / "configs" / "bench.yaml"}), ids=lambda path: path.name
)
def test_check_prints_what_loads_again(path):
    assert load_text(cli("check", path).stdout) == load_config(path)


def test_check_json_and_errors():
    load_text(CLEAN)
    assert json.loads(cli("check", "config.yaml", "--json", "--set", "strict=yes").stdout)["strict"] is True
    assert "Did you mean ranks" in cli("check", "config.yaml", "rank=1", status=2).stderr
    assert "Cannot read" in cli("check", "absent.yaml", status=2).stderr


def test_only_capture_imports_torch():
    python(
        "-c",
        "import sys, profiler, profiler.worker.pipeline; profiler.analyse, profiler.load_config; assert 'torch' "
        "not in sys.modules",
    )
