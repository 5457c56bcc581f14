"""The arguments that every monitor takes, checked when it is built. `Options` is their only declaration."""

from __future__ import annotations

import importlib.util
import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, get_type_hints

P = ParamSpec("P")
PerBatch = float | Callable[[Any], float]
RunLog = str | os.PathLike[str] | bool | None

THOP_FVCORE = ("thop", "fvcore")
ESTIMATORS = ("auto", "operators", "formula", *THOP_FVCORE)
CONVENTIONS = ("full", "masked")


def check_positive(name: str, value: Any, *, whole: bool = False, hint: str = "") -> None:
    wanted = f"{name} must be a positive {'whole number' if whole else 'number'}{hint}, not {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real):
        raise TypeError(wanted)
    if not 0 < float(value) < math.inf:
        raise ValueError(wanted)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def other_convention(attention: str) -> str:
    return "masked" if attention == "full" else "full"


def require_extra(what: str, module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(f'{what} needs an extra: pip install "mfu-monitor[{extra}]"')


def require_estimator(estimator: str) -> None:
    if estimator in THOP_FVCORE:
        require_extra(f'estimator="{estimator}"', estimator, "counters")


def per_batch(given: PerBatch, batch: Any) -> float:
    value = float(given(batch) if callable(given) else given)
    if not 0 <= value < math.inf:
        raise ValueError(f"{value} is not a count")
    return value


Parallelism = Any  # a DeviceMesh, a mapping such as {"tensor": 2}, or None

DATA, TENSOR, CONTEXT, PIPELINE = "data", "tensor", "context", "pipeline"

# The names that Lightning, torchtitan, Accelerate and PyTorch's tutorials give to a mesh's dimensions.
_NAMES = {
    DATA: r"data|batch|[dfh]s?dp|dp|(dp_|data_)?(replicate|shard)",
    TENSOR: r"tensor|tp|model|mp",
    CONTEXT: r"context|cp",
    PIPELINE: r"pipeline|pipe|pp",
}


def kind_of(name: str) -> str | None:
    plain = re.sub(r"(_parallel(ism)?)?(_size|_degree)?$", "", name.lower())
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, plain)), None)


def group_sizes(parallelism: Parallelism) -> dict[str, int]:
    """Returns the group size of each kind of parallelism. Dimensions of one kind multiply."""
    if hasattr(parallelism, "mesh_dim_names"):
        if not parallelism.mesh_dim_names:
            raise ValueError("parallelism is a DeviceMesh without mesh_dim_names, which tell what each does")
        parallelism = dict(zip(parallelism.mesh_dim_names, parallelism.shape, strict=True))
    if not isinstance(parallelism, Mapping):
        raise TypeError(
            f'parallelism must be a DeviceMesh or sizes like {{"tensor": 2}}, not {parallelism!r}'
        )
    sizes: dict[str, int] = {}
    for name, size in parallelism.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 1:
            raise ValueError(f"parallelism[{name!r}] must be a positive whole number, not {size!r}")
        if kind := kind_of(str(name)):
            sizes[kind] = sizes.get(kind, 1) * int(size)
        elif size != 1:
            raise ValueError(
                f"parallelism has a dimension {name!r}, and only data (dp), tensor (tp), context (cp) and "
                "pipeline (pp) can be accounted for"
            )
    return sizes


@dataclass(frozen=True, kw_only=True)
class Options:
    """
    Args:
        flops_per_batch: Forward and backward FLOPs of one micro-batch of one replica: a number, or a function
            of the batch. By default the module's attribute of that name, or else they are counted.
        tokens_per_batch: Tokens in one micro-batch of one replica: a number, or a function of the batch.
        estimator: How FLOPs are counted: "auto", "operators", "formula", "thop" or "fvcore".
        attention: "full" counts every query-key pair, as PaLM does; "masked" only those that the mask keeps.
        peak_tflops: One device's theoretical dense peak, for whatever dtype the step runs in.
        mamf_tflops: One device's maximum achievable matmul rate, likewise.
        peak_gb_per_s: One device's peak memory bandwidth, for generation's MBU and the limits that `explain` finds.
        log_every_n_steps: Our own interval, whatever the Trainer's is. Values cover the whole interval.
        run_log: Path of the JSON Lines record, by default in the trainer's log folder. False for none.
        nvtx: Put each batch in an NVTX range, for Nsight.
        explain: Profile a few steady steps, and say where the step time goes and what to change.
        dashboard: Save a wandb workspace for the run's project. A string is the view's name.
        parallelism: A DeviceMesh or group sizes, such as {"context": 2}, for a layout that cannot be seen.
    """

    flops_per_batch: PerBatch | None = None
    tokens_per_batch: PerBatch | None = None
    estimator: str = "auto"
    attention: str = "full"
    peak_tflops: float | None = None
    mamf_tflops: float | None = None
    peak_gb_per_s: float | None = None
    log_every_n_steps: int = 1
    run_log: RunLog = None
    nvtx: bool = False
    explain: bool = False
    dashboard: bool | str = False
    parallelism: Parallelism = None

    def __post_init__(self) -> None:
        for name in ("flops_per_batch", "tokens_per_batch"):
            value = getattr(self, name)
            if value is not None and not callable(value):
                check_positive(name, value, hint=" or a function of the batch")
        for name in ("peak_tflops", "mamf_tflops"):
            value = getattr(self, name)
            if value is not None:
                check_positive(name, value)
                if value >= 1e9:
                    raise ValueError(f"{name} is in TFLOP/s: for {value:g} FLOP/s pass {value / 1e12:g}")
        if self.peak_gb_per_s is not None:
            check_positive("peak_gb_per_s", self.peak_gb_per_s)
            if self.peak_gb_per_s >= 1e9:
                raise ValueError(f"peak_gb_per_s is in GB/s: pass {self.peak_gb_per_s / 1e9:g}")
        check_choice("estimator", self.estimator, ESTIMATORS)
        require_estimator(self.estimator)
        check_choice("attention", self.attention, CONVENTIONS)
        check_positive("log_every_n_steps", self.log_every_n_steps, whole=True)
        for name in ("nvtx", "explain"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not isinstance(self.dashboard, bool | str) or self.dashboard == "":
            raise TypeError(f"dashboard must be True, False or the name of the view, not {self.dashboard!r}")
        if self.dashboard:
            require_extra("dashboard=", "wandb_workspaces", "wandb")
        if self.parallelism is not None:
            group_sizes(self.parallelism)
        if not isinstance(self.run_log, str | os.PathLike | bool | None):
            raise TypeError(f"run_log must be a path, or False for no run log, not {self.run_log!r}")
        if self.run_log == "":
            raise ValueError("run_log is empty: give a path, or False for no run log")
        if (path := self.run_log_path(None)) and path.is_dir():
            raise ValueError(f"run_log must name a file, and {path} is a folder")

    def run_log_path(self, default: Path | None) -> Path | None:
        if self.run_log is False:
            return None
        if self.run_log is None or self.run_log is True:
            return default
        return Path(os.path.expanduser(self.run_log))


def arguments_of(options: Callable[P, Options]) -> Callable[[Any], Callable[Concatenate[Any, P], None]]:
    """Turns `__init__(self, options)` into one that takes the fields of this class, and is documented by it.

    `help`, type checkers and LightningCLI then see each argument by its name.
    """

    def decorate(init: Any) -> Any:
        hints, signature = get_type_hints(options), inspect.signature(options)

        def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{type(self).__name__}() {error}") from None
            init(self, options(*args, **kwargs))

        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        fields = [field.replace(annotation=hints[name]) for name, field in signature.parameters.items()]
        vars(__init__)["__signature__"] = signature.replace(parameters=[own, *fields])
        __init__.__annotations__ = {**hints, "return": None}
        __init__.__doc__ = options.__doc__
        __init__.__module__ = init.__module__
        __init__.__qualname__ = init.__qualname__
        return __init__

    return decorate
