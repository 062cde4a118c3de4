"""The one training loop: any device, any number of processes, resumable after a kill."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from bloodfilm.services.analysis.workers import count_cpus

Batch = dict[str, Tensor]
History = list[dict[str, float]]
SAVE_EVERY_S = 60
AVERAGE_EVERY = 8
MAX_LOADER_WORKERS = 15  # that draw batches for a GPU


def get_warmup_factor(progress: float) -> float:
    """The learning rate's multiplier, which rises to 1 over the first steps."""
    return min(1.0, 0.05 + progress / 0.04)


class TrainingTask(nn.Module):
    """A network that samples its own batches and returns named losses."""

    seconds_per_step = 0.0  # the median processor time, once it has been trained

    def sample_batch(self, rng: np.random.Generator, progress: float) -> dict[str, np.ndarray]:
        """One batch. It depends on nothing but the arguments, so a resumed run sees the same data."""
        raise NotImplementedError

    def forward(self, batch: Batch, progress: float) -> dict[str, Tensor]:
        """Named, weighted losses; `progress` runs from 0 to 1."""
        raise NotImplementedError

    def prepare_step(self, step: int) -> None:
        """Called before each forward pass."""

    def create_optimiser(self, rate: float) -> torch.optim.Optimizer:
        groups = [
            {"params": [weights for weights in self.parameters() if weights.ndim > 1], "weight_decay": 0.05},
            {"params": [weights for weights in self.parameters() if weights.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, rate, fused=True)

    def get_rate_factor(self, progress: float) -> float:
        """A short warm-up, then a cosine to zero."""
        return get_warmup_factor(progress) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class TrainingPlan:
    steps: int
    rate: float
    seed: int = 0
    average: float = 0.0  # span of the moving average of weights, as a share of the steps; 0 for none


class _Batches(Dataset):
    def __init__(self, task: TrainingTask, plan: TrainingPlan, rank: int) -> None:
        self.task = task
        self.plan = plan
        self.rank = rank

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self.plan.seed, self.rank, index])
        return self.task.sample_batch(rng, index / self.plan.steps)


def _select_precision() -> str:
    """bf16 only where the hardware has it: emulated, it is slower than fp32."""
    native = torch.cuda.is_bf16_supported() if torch.cuda.is_available() else torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "no"


def _update_average(average: dict[str, Tensor], task: TrainingTask, weight: float) -> None:
    for name, value in task.state_dict().items():
        if name in average and value.is_floating_point():
            average[name].lerp_(value, weight)
        else:
            average[name] = value.clone()


@dataclass
class _TrainingState:
    """What a checkpoint holds beside the weights and the optimiser."""

    step: int = 0
    history: History = field(default_factory=list)
    average: dict[str, Tensor] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)  # of each step


def _save(progress: _TrainingState, task: TrainingTask, optimiser: torch.optim.Optimizer, checkpoint: Path) -> None:
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    part = checkpoint.with_suffix(".part")
    torch.save({**vars(progress), "task": task.state_dict(), "optimiser": optimiser.state_dict()}, part)
    part.replace(checkpoint)


def _resume(
    task: TrainingTask, optimiser: torch.optim.Optimizer, checkpoint: Path, device: torch.device
) -> _TrainingState:
    if not checkpoint.exists():
        return _TrainingState()
    saved = torch.load(checkpoint, map_location=device, weights_only=True)
    task.load_state_dict(saved.pop("task"))
    optimiser.load_state_dict(saved.pop("optimiser"))
    return _TrainingState(**saved)


class _Trainer:
    def __init__(self, task: TrainingTask, plan: TrainingPlan, checkpoint: Path) -> None:
        self.task = task
        self.plan = plan
        self.accelerator = Accelerator(
            cpu=not torch.cuda.is_available(),
            mixed_precision=_select_precision(),
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
        )
        task.to(self.accelerator.device)
        optimiser = task.create_optimiser(plan.rate)
        self.progress = _resume(task, optimiser, checkpoint, self.accelerator.device)
        self.network, self.optimiser = self.accelerator.prepare(task.train(), optimiser)

    def load_remaining_batches(self) -> DataLoader:
        batches = _Batches(self.task, self.plan, self.accelerator.process_index)
        steps = range(self.progress.step, self.plan.steps)
        workers = min(count_cpus() // self.accelerator.num_processes - 1, MAX_LOADER_WORKERS)
        if workers < 1 or self.accelerator.device.type != "cuda" or sys.platform != "linux":
            return DataLoader(batches, None, sampler=steps)
        # Only forked workers share the cells' pixels; any others would each get a copy.
        return DataLoader(batches, None, sampler=steps, num_workers=workers, multiprocessing_context="fork")

    def take_step(self, batch: Batch) -> dict[str, float]:
        plan = self.plan
        step = self.progress.step
        torch.manual_seed(plan.seed * 1_000_003 + step)
        for group in self.optimiser.param_groups:
            group["lr"] = plan.rate * group.get("share", 1) * self.task.get_rate_factor(step / plan.steps)
        self.task.prepare_step(step)
        on_device = {name: values.to(self.accelerator.device) for name, values in batch.items()}
        losses = self.network(on_device, step / plan.steps)
        self.accelerator.backward(sum(losses.values()))
        self.accelerator.clip_grad_norm_(self.task.parameters(), 5.0)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.progress.step += 1
        if plan.average and (step % AVERAGE_EVERY == 0 or self.is_done):
            _update_average(self.progress.average, self.task, min(1.0, AVERAGE_EVERY / (plan.average * plan.steps)))
        return {name: loss.item() for name, loss in losses.items()}

    @property
    def is_done(self) -> bool:
        return self.progress.step >= self.plan.steps

    def finish(self) -> None:
        self.accelerator.wait_for_everyone()
        self.accelerator.unwrap_model(self.network, keep_fp32_wrapper=False)
        if self.progress.average:
            self.task.load_state_dict(self.progress.average)
        self.task.seconds_per_step = float(np.median(self.progress.seconds or [0]))
        self.task.cpu().eval()


def _average_losses(rows: History) -> dict[str, float]:
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in rows[-1]}


def fit(
    task: TrainingTask, plan: TrainingPlan, checkpoint: Path, report: Callable[[dict[str, float]], None] | None = None
) -> History:
    """Train `task` in place, going on from `checkpoint` if it exists.

    Args:
        report: Gets each row of the history as it is made.

    Returns:
        Up to a hundred rows, each with a `step` and the mean of every loss since the row before.
    """
    trainer = _Trainer(task, plan, checkpoint)
    progress = trainer.progress
    is_main = trainer.accelerator.is_main_process
    recent: History = []
    saved_at = time.monotonic()
    started_at = time.process_time()
    for batch in trainer.load_remaining_batches():
        recent.append(trainer.take_step(batch))
        progress.seconds.append(time.process_time() - started_at)
        if trainer.is_done or len(recent) >= plan.steps / 100:
            progress.history.append({"step": progress.step, **_average_losses(recent)})
            recent = []
            if report and is_main:
                report(progress.history[-1])
        if is_main and (trainer.is_done or time.monotonic() - saved_at > SAVE_EVERY_S):
            _save(progress, task, trainer.optimiser, checkpoint)
            saved_at = time.monotonic()
        started_at = time.process_time()
    trainer.finish()
    return progress.history
