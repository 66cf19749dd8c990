"""The workloads of the `field` benchmark, and how a user of each would follow our advice.

The scripts are in field_jobs. Which advice does not apply to which script is model-labelled.
"""

import re
from dataclasses import dataclass, field

DOES_NOT_APPLY = None
ASKS_FOR_NO_CHANGE = ("warm_up", "look_into_stall", "find_what_grows")


@dataclass(frozen=True)
class Workload:
    libraries: tuple[str, ...]
    """The modules that it imports, from the extra `field`."""
    model: str = "model"
    model_is_used_at: str = "with reporting.loop("
    """The beginning of the line before which a user would change the model."""
    runs_the_loop: bool = False
    """The whole loop is one call of the library, in the line after `reporting.loop`."""
    ranks: int = 1
    is_server: bool = False
    trains: bool = True
    edits: dict = field(default_factory=dict)
    """For a fix that this library spells in its own way: the text to replace, and its replacement."""


_NOTHING_IS_VALIDATED = {"validate_less_often": DOES_NOT_APPLY}
# What we may take for a start-up there is the job itself.
_INFERENCE = {"prepare_before_the_job": DOES_NOT_APPLY, **_NOTHING_IS_VALIDATED}
_FUSED_IN_SB3 = ('"CartPole-v1",', '"CartPole-v1", policy_kwargs={"optimizer_kwargs": {"fused": True}},')
_SB3 = Workload(
    ("stable_baselines3",),
    model="agent.policy",
    runs_the_loop=True,
    edits={"fused_optimizer": _FUSED_IN_SB3, "run_less_often": DOES_NOT_APPLY, **_NOTHING_IS_VALIDATED},
)
_SERVER = Workload(("fastapi", "uvicorn"), runs_the_loop=True, is_server=True, trains=False, edits=_INFERENCE)

WORKLOADS = {
    "lightning_classifier": Workload(
        ("lightning",),
        runs_the_loop=True,
        edits={"validate_less_often": ("Trainer(", "Trainer(check_val_every_n_epoch=5, ")},
    ),
    "trainer_with_peft": Workload(
        ("transformers", "peft", "datasets"),
        runs_the_loop=True,
        model_is_used_at="trainer = ",
        edits=_NOTHING_IS_VALIDATED,
    ),
    "trl_sft": Workload(
        ("trl",),
        runs_the_loop=True,
        model_is_used_at="trainer = ",
        edits={
            "remove_checkpointing": ("use_cpu=True", "use_cpu=True, gradient_checkpointing=False"),
            **_NOTHING_IS_VALIDATED,
        },
    ),
    "sb3_ppo": _SB3,
    "sb3_dqn": _SB3,
    "sentence_embeddings": Workload(("sentence_transformers",), trains=False, edits=_INFERENCE),
    "generate": Workload(("transformers",), trains=False, edits=_INFERENCE),
    "graph_classifier": Workload(
        ("torch_geometric",),
        edits={"faster_samples": ("losses = []", "loader = list(loader)\nlosses = []"), **_NOTHING_IS_VALIDATED},
    ),
    "diffusion_sampling": Workload(("diffusers",), model="pipeline.unet", trains=False, edits=_INFERENCE),
    "skorch_classifier": Workload(
        ("skorch",),
        runs_the_loop=True,
        model_is_used_at="net = ",
        edits={
            "fused_optimizer": ("NeuralNetClassifier(model", "NeuralNetClassifier(model, optimizer__fused=True"),
            "loader_workers": ("NeuralNetClassifier(model", "NeuralNetClassifier(model, iterator_train__num_workers=1"),
        },
    ),
    "accelerate_two_ranks": Workload(("accelerate",), ranks=2, edits=_NOTHING_IS_VALIDATED),
    "lbfgs_fit": Workload(
        (),
        # Its only Python loop is inside torch's optimizer.
        edits=dict.fromkeys(["fused_optimizer", "foreach_operators", "speed_up_python"], DOES_NOT_APPLY)
        | _NOTHING_IS_VALIDATED,
    ),
    "fastapi_sync": _SERVER,
    "fastapi_async": _SERVER,
}


def does_not_apply(workload, fix):
    return workload.edits.get(fix, ()) is DOES_NOT_APPLY


def edited(source, workload, fix, advice):
    """The script with that advice followed as it is typed. It is unchanged if there is no edit for the fix."""
    if fix in workload.edits:
        return source if does_not_apply(workload, fix) else source.replace(*workload.edits[fix], 1)
    if fix == "fused_optimizer":
        return re.sub(r"(torch\.optim\.\w+\(\w+\.parameters\(\))", r"\1, fused=True", source)
    if workers := re.search(r"num_workers=\d+", advice):
        return re.sub(r"(DataLoader\(\w+)", rf"\1, {workers[0]}", source)
    typed = re.search(
        r"model = torch\.compile\(.*?\)|model\.(compile|to)\(.*?\)|torch\.set_num_threads\(\d+\)|gc\.freeze\(\)", advice
    )
    if not typed:
        return source
    statement = re.sub(r"\bmodel\b", workload.model, typed[0])
    anchor = f"\n{workload.model_is_used_at}"
    return source.replace(anchor, f"\nimport gc, torch\n{statement}{anchor}", 1)
