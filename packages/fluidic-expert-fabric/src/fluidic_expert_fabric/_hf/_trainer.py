"""transformers' Trainer, with the steps that must know of the other ranks' experts replaced."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import sort_checkpoints

from fluidic_expert_fabric._checkpoints import (
    load_adapter,
    load_optimizer,
    load_weights,
    save_optimizer,
    save_pretrained,
)
from fluidic_expert_fabric._core import CheckpointError, Fabric
from fluidic_expert_fabric._hf._collectives import Collectives
from fluidic_expert_fabric._model import fabric_of, find_sharded
from fluidic_expert_fabric._training import clip_grad_norm_, sync_gradients
from fng import RankLost

_REFUSED = {
    "fsdp": 'To split the dense weights too, use transformers.Trainer and ep_implementation="fluidic".',
    "deepspeed": "It would take the ranks' experts for copies of each other. Leave it out.",
    "parallelism_config": "Each rank must have its own batch and all dense weights. Leave it out.",
    "auto_find_batch_size": "One rank would start again while the others go on. Set the batch size yourself.",
    "enable_jit_checkpoint": "All ranks must save at the same step. Use save_steps.",
}


class _Step(NamedTuple):
    """What it takes to start an optimizer step again."""

    batches: list[Any]
    members: tuple[int, ...]
    loss_before: Tensor


class Trainer(transformers.Trainer):
    """`transformers.Trainer` for a sharded model, or for a PeftModel around one. Every rank makes the same calls.

    With replicas it outlives any rank: the survivors repeat the step, evaluation or save that the loss cut short.
    """

    model: Any
    args: Any
    optimizer: Any
    lr_scheduler: Any
    state: Any
    _step: _Step | None = None

    def __init__(self, model: Any = None, args: Any = None, *rest: Any, **keywords: Any) -> None:
        if model is None:
            raise TypeError("fef.Trainer takes no model_init. Pass the model from fef.from_pretrained or fef.shard.")
        self.fabric = fabric_of(model)
        args = args or transformers.TrainingArguments("tmp_trainer")
        _fit_to_job(args, self.fabric, next(model.parameters()).device)
        super().__init__(model, args, *rest, **keywords)
        # With this, the base class wraps the model in no DistributedDataParallel.
        self.is_distributed_loading_by_transformers = True
        self._collectives = Collectives(self.fabric, self._take_new_roles)
        self._collectives.renumber()

    def train(self, resume_from_checkpoint: Any = None, *rest: Any, **keywords: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _latest_whole_checkpoint(self.args.output_dir)
        with self._collectives.installed():
            return super().train(resume_from_checkpoint, *rest, **keywords)

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        return self._collectives.until_done(super().evaluate, *arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        return self._collectives.until_done(super().predict, *arguments, **keywords)

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        self._collectives.until_done(super().save_model, *arguments, **keywords)

    def get_batch_samples(self, *arguments: Any, **keywords: Any) -> Any:
        batches, count = super().get_batch_samples(*arguments, **keywords)
        self._step = _Step(batches, self.fabric.members, self._tr_loss.clone())
        return batches, count

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        step, last = self._step, self.accelerator.sync_gradients
        if step is None:  # not called by train
            return self._backward(model, [inputs], num_items_in_batch, last)
        if step.members == self.fabric.members:
            try:
                return self._backward(model, [inputs], num_items_in_batch, last)
            except RankLost as error:
                if error.fatal:
                    raise
        # The survivors may have raised in different batches, so they meet again at the last.
        return self._collectives.until_done(self._repeat, model, step) if last else torch.zeros_like(self._tr_loss)

    def _backward(self, model: nn.Module, batches: list[Any], count: Any, sync: bool) -> Tensor:
        losses = [super(Trainer, self).training_step(model, inputs, count) for inputs in batches]
        if sync:
            sync_gradients(model)
        return torch.stack(losses).sum(0)

    def _repeat(self, model: nn.Module, step: _Step) -> Tensor:
        model.zero_grad()
        self._tr_loss.copy_(step.loss_before)
        return self._backward(model, step.batches, self._get_num_items_in_batch(step.batches, self.args.device), True)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        self._step = None
        return super()._finalize_training(*arguments, **keywords)

    def _take_new_roles(self) -> None:
        was_main = self.state.is_world_process_zero
        self.state.is_world_process_zero = self.is_world_process_zero()
        self.state.is_local_process_zero = self.is_local_process_zero()
        vars(self).pop("_eval_dataloaders", None)  # which split their data among all ranks
        if self.is_in_train and self.state.is_world_process_zero and not was_main:
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, transformers.ProgressCallback):
                    callback.on_train_begin(self.args, self.state, self.control)

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        """The model's first call does that."""

    def _clip_grad_norm(self, model: nn.Module, max_norm: float | None = None) -> Tensor:
        self.accelerator.unscale_gradients()
        # The gradients are whole since their sync, so a loss here costs nothing.
        return self._collectives.until_done(clip_grad_norm_, model, max_norm or self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return self._clip_grad_norm(model, math.inf) if grad_norm is None else grad_norm

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        def save() -> None:
            super(Trainer, self)._save_checkpoint(*arguments, **keywords)
            self._collectives.barrier()  # the main process may be lost before it has written the last file

        self._collectives.until_done(save)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not find_sharded(self.model):  # after fef.unshard
            return super()._save(output_dir, state_dict)
        folder = Path(output_dir or self.args.output_dir)
        save_pretrained(self.model, folder)
        with self.fabric.exchange.together("Trainer.save_model"):
            if self.args.should_save:
                if processor := self.processing_class or getattr(self.data_collator, "tokenizer", None):
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_optimizer(self.model, self.optimizer, output_dir)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        # The main process goes on to mark the checkpoint as whole, and to delete older ones.
        with self.fabric.exchange.together("Trainer._save_rng_state"):
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights load after the optimizer, so that a damaged state leaves them unchanged."""
        remedy = "Pass a whole checkpoint-N folder, or True for the latest in output_dir."
        if not Path(resume_from_checkpoint).is_dir():
            raise CheckpointError(f"There is no folder {resume_from_checkpoint}. {remedy}")
        if not _is_whole(resume_from_checkpoint):
            raise CheckpointError(
                f"{resume_from_checkpoint} has no readable {TRAINER_STATE_NAME}, so it is no checkpoint or its save "
                f"did not finish. {remedy}"
            )

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        assert checkpoint is not None
        if Path(checkpoint, OPTIMIZER_NAME).exists():
            raise CheckpointError(
                f"transformers.Trainer saved {checkpoint}, and its optimizer state names no parameters. "
                "Load its weights with fef.from_pretrained, and train without resume_from_checkpoint."
            )
        # A checkpoint from save_only_model has neither.
        if (schedule := Path(checkpoint, SCHEDULER_NAME)).exists():
            try:
                state = torch.load(schedule, weights_only=True)
            except Exception as error:
                raise CheckpointError(f"{schedule} is damaged. Resume from an earlier checkpoint.") from error
            self._collectives.until_done(load_optimizer, self.model, self.optimizer, checkpoint)
            self.lr_scheduler.load_state_dict(state)
        self._load_weights(checkpoint)

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint)

    def _load_weights(self, folder: str) -> None:
        names = getattr(self.model, "peft_config", ())
        for name in names:
            path = folder if name == "default" else Path(folder, name)
            self._collectives.until_done(load_adapter, self.model, path, name)
        if not names:
            self._collectives.until_done(load_weights, self.model, folder)


def _fit_to_job(args: Any, fabric: Fabric, device: torch.device) -> None:
    for name, remedy in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"fef.Trainer cannot use {name}. {remedy}")
    if device.type == "cpu" and not args.use_cpu:
        # Without use_cpu, accelerate takes each process for a job of its own, or moves the model to a GPU.
        args.use_cpu = True
        vars(args).pop("_setup_devices", None)
        args._setup_devices  # noqa: B018  (joins the process group)
    if args.n_gpu > 1:
        args._n_gpu = 1  # and so no DataParallel
    if fabric.replicas > 1:
        if args.optim == "adafactor":
            raise ValueError("Adafactor takes norms over each rank's experts, so their copies would differ. Use AdamW.")
        if args.accelerator_config.dispatch_batches:
            raise ValueError("With replicas, no rank may read the others' batches. Leave dispatch_batches out.")
        args.accelerator_config.dispatch_batches = False
    seats = (fabric.world_size, fabric.rank), (len(fabric.members), fabric.members.index(fabric.rank))
    if (args.world_size, args.process_index) not in seats:
        raise ValueError(
            f"The model is rank {fabric.rank} of {fabric.world_size}, but the training arguments are process "
            f"{args.process_index} of {args.world_size}. Start the script with torchrun, and pass no rendezvous."
        )


def _is_whole(folder: str) -> bool:
    """The trainer's state is the last file of a save."""
    with suppress(OSError, ValueError):
        return bool(json.loads(Path(folder, TRAINER_STATE_NAME).read_bytes()))
    return False


def _latest_whole_checkpoint(output_dir: str) -> str:
    if not (whole := list(filter(_is_whole, sort_checkpoints(output_dir)))):
        raise CheckpointError(f"{output_dir} holds no finished checkpoint. Start without resume_from_checkpoint.")
    return whole[-1]
