"""Hears each batch: its heavy operators, the inputs of its forward passes, and any generation in it or before it."""

from __future__ import annotations

import re
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from mfu_monitor import batches
from mfu_monitor.batches import BatchInfo
from mfu_monitor.flops.listening.generation import Generation, Generations
from mfu_monitor.flops.listening.inputs import Inputs, Sizes, tensors_of, token_tables
from mfu_monitor.flops.listening.operators import Operators
from mfu_monitor.flops.listening.sums import Sums
from mfu_monitor.flops.listening.traffic import Traffic
from mfu_monitor.flops.watching.step import WatchedBatch
from mfu_monitor.timing.clock import Clock
from mfu_monitor.torch_compat import dynamo

_LEAST_WIDTH = 0.9  # of the table's rows, which may be padded, for scores to be over the vocabulary
_POSITIONS = re.compile("pos|wpe")


class Heard(NamedTuple):
    sums: Sums  # without generation
    sizes: Sizes | None  # None where the batch's own hold
    generations: list[Generation]
    may_repeat: bool  # whether another batch of these shapes and allocations would sound the same


class _Lookup(NamedTuple):
    ids: weakref.ref[torch.Tensor]
    table: int  # its address, or 0 for a compiled call
    trains: bool


class Listener:
    def __init__(self, model: nn.Module, device: torch.device, clock: Clock) -> None:
        self.operators = Operators(device, self)
        self.generations = Generations(self.operators, clock, self)
        self.on_generation: Callable[[bool], None] = lambda is_running: None
        self.tables: set[torch.Size] = set()  # of token embeddings
        self.only_infers = False  # work has been heard, and no batch has made an autograd graph
        self._has_trained = False
        self._model = weakref.ref(model)  # as only the garbage collector frees a listener
        self._generator: weakref.ref[nn.Module] | None = None  # whose `generate()` was called
        self.inputs = Inputs(model)
        self._in_batch = False
        self._in_compiled_pass = False
        self._latest: _Lookup | None = None  # which began the pass that is running
        self._all_tables: set[torch.Size] = set()
        self._position_weights: set[int] = set()  # by id, as such a table may have the shape of the tokens'
        self._add_tables(model)

    def _add_tables(self, model: nn.Module) -> None:
        self.tables |= token_tables(model)
        for name, module in model.named_modules():
            if isinstance(module, nn.Embedding):
                self._all_tables.add(torch.Size((module.num_embeddings, module.embedding_dim)))
                if _POSITIONS.search(name.rpartition(".")[2]):
                    self._position_weights.update(map(id, module.parameters()))

    @property
    def is_generating(self) -> bool:
        """Whether a generation is running, or waits for its batch to end."""
        return self.generations.has_any

    def start(self) -> None:
        if not self.operators.is_on:
            self.operators.start()

    def stop(self) -> None:
        self.operators.stop()

    def begin(self, info: BatchInfo, watch: WatchedBatch | None) -> None:
        self.inputs.begin(info)
        self._in_batch = True
        self._latest = None
        self.operators.after_backward = True
        self.operators.thread = threading.get_ident()
        self.generations.begin_batch(watch)

    def end(self, *, trained: bool) -> Heard:
        sums, ended = self.generations.end_batch()
        sums.close()
        generated = sum(each.sequences for each in ended if each.in_batch)
        sizes = self.inputs.sizes(generated=generated, trained=trained) if self._in_batch else None
        self._in_batch = False
        self._has_trained |= trained
        self.only_infers = not self._has_trained and (self.only_infers or bool(ended or sums.flops))
        return Heard(sums, sizes, ended, not (ended or sums.late or self.inputs.read_values))

    def abandon(self) -> None:
        """Forgets the batch, or any generation since the last one."""
        self._in_batch = False
        self.generations.abandon()

    def see_generator(self, model: nn.Module) -> None:
        """Notes the model whose `generate()` was called, which need not be a part of the one that is trained."""
        if self._generator is None or self._generator() is not model:
            self._generator = weakref.ref(model)
            self._add_tables(model)
            self.operators.traffic = None

    def may_decode(self) -> None:
        model = (self._generator or self._model)()
        if self.operators.traffic is None and model is not None:
            self.operators.traffic = Traffic(model)

    def began(self) -> None:
        self.on_generation(True)

    def ended(self) -> None:
        self.on_generation(False)

    def see_lookup(self, table: torch.Tensor, ids: torch.Tensor) -> None:
        if self._in_compiled_pass or not ids.ndim or id(table) in self._position_weights:
            return
        if table.shape in self.tables:
            self._see_pass(ids, table.data_ptr())
        elif table.shape not in self._all_tables:  # a reward model's, say
            self.generations.see_other_model()

    def see_compiled(self, call: dynamo.CompiledCall) -> None:
        """Takes a compiled call for the start of a pass, since the compiler makes its own kernel for a lookup."""
        if self._in_compiled_pass:
            return
        if not self.tables:
            if self._in_batch and self.operators.after_backward:
                self.inputs.see_call(dynamo.called_module(call.function), call.args, call.kwargs)
                self.operators.after_backward = False
        elif (ids := batches.token_ids(tensors_of(call.args, call.kwargs))) is not None:
            self._see_pass(ids, 0)
            self._in_compiled_pass = True
            call.on_exit(lambda: setattr(self, "_in_compiled_pass", False))

    def _see_pass(self, ids: torch.Tensor, table: int) -> None:
        operators = self.operators
        trains = torch.is_grad_enabled()
        latest = self._latest
        is_other_part = latest and latest.ids() is ids and latest.trains == trains and latest.table != table
        if is_other_part and not (trains and operators.after_backward):
            return  # a second table, or a compiled block, in the same pass
        self._latest = _Lookup(weakref.ref(ids), table, trains)
        if trains:
            self.generations.interrupt()
        is_input = trains or not self.generations.see_pass(ids.shape)
        if is_input and self._in_batch and ids.ndim == 2:  # not class labels
            self.inputs.see_ids(ids, operators.after_backward, generated=self.is_generating)
        operators.after_backward &= not trains

    def see_early_product(self) -> None:
        if torch.is_grad_enabled():
            self.generations.see_training_product()
        if not self.tables:
            self.operators.after_backward = False
        if not self.tables or self.inputs.knows_nothing:
            self.inputs.see_first_product()

    def see_choice(self, scores: torch.Tensor) -> None:
        width = scores.shape[-1] if scores.ndim and scores.is_floating_point() else 0
        if any(width >= _LEAST_WIDTH * rows for rows, _ in self.tables):
            self._latest = None
            self.generations.see_choice(len(scores) if scores.ndim > 1 else 1)
