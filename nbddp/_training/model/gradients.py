"""What a prepared model adds to DDP's backward pass: the weight of an uneven batch, and averaging where DDP does none.

A gradient is weighed as it enters a parameter's `.grad`. So regularisers, penalties, chained models and accumulation
are all weighed once, and `autograd.grad` is left alone. The hooks sit on autograd's nodes, not on the user's objects,
and an evenly split step that DDP serves runs none of them. Runs on ranks, which all take the same branches, since
they decide only on what every rank knows: the model, the options and the split of the batch.
"""

from __future__ import annotations

import functools
import logging
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbddp import _host
from nbddp._compat.pytorch import ddp_steps
from nbddp._compat.pytorch.autograd import after_backward, backward_id, backward_is_whole, uncompiled, with_hooks
from nbddp._training import batch_shares, pytrees, world
from nbddp._training.batch_shares import Share
from nbddp._training.guards import hyperparameters
from nbddp._training.model.averaging import average_gradients, weighed
from nbddp._training.model.batchnorm import Norms
from nbddp._training.model.parameter_hooks import HeldHooks
from nbddp._training.model.reentrancy import Reentrancy

_log = logging.getLogger(__name__)

Grads = tuple[torch.Tensor | None, ...]

#: Each prepared model's. It is kept beside the wrapper, whose own state travels to the notebook.
of_wrapper: weakref.WeakKeyDictionary[DistributedDataParallel, Gradients] = weakref.WeakKeyDictionary()
#: Also those that have been replaced, and that a graph still holds.
everyone: weakref.WeakSet[Gradients] = weakref.WeakSet()


@dataclass(eq=False)
class _Pass:
    """One forward pass. It lives as long as its graph."""

    share: Share | None
    sync: bool  # made outside `no_sync`
    reduced: bool  # announced to DDP's reducer
    simple: bool  # one output, and nothing upstream: weighing the output is the same as weighing the parameters
    at_output: bool = False  # weighed there, because it shares a backward pass with a batch of another weight


class Gradients:
    """The live half of a prepared model. It dies with its wrapper, and takes its hooks along."""

    def __init__(self, wrapper: DistributedDataParallel, *, higher_order: bool, sync_batchnorm: bool) -> None:
        self._wrapper = weakref.ref(wrapper)
        self.module, self.higher_order, self._sync_batchnorm = wrapper.module, higher_order, sync_batchnorm
        self._handles: list[Any] = []  # of the hooks on the parameters' nodes
        self._parameters: list[nn.Parameter] = []
        self._nodes: list[Node] = []
        self._survey(wrapper)
        self._reducers_nodes = self._nodes
        self.reducer_fits = True  # the trainable parameters are those that the reducer was built for
        self.reducer_waits = False  # it will average the next backward pass
        self._waiting: weakref.WeakSet[_Pass] = weakref.WeakSet()  # no backward pass has reached them yet
        self._first: tuple[int, _Pass | None] = (-1, None)  # a backward pass, and the forward that it reached first
        self._aim: tuple[int, Share | None, bool] = (-1, None, False)  # when it was set, the batch, whether to average
        self._ending: weakref.ref[Any] | None = None  # the call of `_end` that the engine has queued
        self._accumulated = False  # the running backward pass has reached a parameter
        self._settled = False  # the gradients come from a backward pass, and were not assigned by the user
        self._verify = False  # the reducer is to be checked when the backward pass ends
        self.held = False  # inside a method of the model, which may run several backward passes of its own
        self.reentrancy = Reentrancy()
        self._users_hooks: HeldHooks | None = None
        self._unsynced = False  # the gradients hold what a pass under `no_sync` left there
        everyone.add(self)
        weakref.finalize(self, _remove, self._handles)
        if higher_order:
            _watch_optimizers()
            self._hook()  # functional code reaches the parameters without calling the model

    def refresh(self, wrapper: DistributedDataParallel) -> None:
        """Notice parameters that were frozen, thawed, converted or replaced since the last pass."""
        if self._users_hooks and backward_id() < 0:  # the last backward pass failed
            self._release_hooks()
        if self.suspect or self._state != [(p.requires_grad, p.dtype) for p in self._parameters]:
            self._survey(wrapper)
            fits = self._nodes == self._reducers_nodes
            if fits != self.reducer_fits:
                _log.debug("the parameters of a %s changed; DDP's reducer fits: %s", type(self.module).__name__, fits)
            self.reducer_fits = fits

    def suits_reducer(self, wrapper: DistributedDataParallel) -> bool:
        """After a forward pass that made reentrant checkpoints. If not, the reducer is called off."""
        if self.reentrancy.suits_reducer(wrapper):
            self._hook()
            return True
        ddp_steps.reset_reducer(wrapper)
        self.reducer_waits = False
        return False

    def aim(self, share: Share | None, *, average: bool) -> None:
        """Weigh the next gradients as `share`, and `average` them when their backward pass ends."""
        self._aim = batch_shares.clock, share, average
        if average or self.higher_order or not (share is None or share.even):
            self._hook()
        elif self._handles and not self._verify and self.reentrancy.reached is None:
            _remove(self._handles)

    def aimed(self) -> tuple[Share | None, bool]:
        """What `aim` was given. Its batch lapses when a loop moves on."""
        when, share, average = self._aim
        if when != batch_shares.clock:
            share = batch_shares.current() if self.higher_order else None
        return share, average

    def follow(self, output: Any, share: Share | None, *, sync: bool, reduced: bool, chained: bool) -> bool:
        """Recognise this forward pass when a backward pass reaches its outputs. False if none can."""
        nodes = pytrees.grad_fns_in(output)
        if not nodes:
            return False
        simple = len(nodes) == 1 and not (chained or self.higher_order or self.norms.sharing(share))
        this = _Pass(share, sync, reduced, simple)
        if self._waiting:
            waiting = [this, *self._waiting]
            mixed = any(not batch_shares.weigh_alike(share, other.share) for other in waiting)
            if mixed and all(other.simple for other in waiting):
                for other in waiting:
                    other.at_output = True
        self._waiting.add(this)
        self._ending, self._settled = None, False
        for node in nodes:
            node.register_prehook(functools.partial(_at_output, self._wrapper(), self, this))
        return True

    def rest(self, *, retire: bool = False) -> None:
        """Forget any pass under way. Retired, even a higher-order model does nothing until it is called again."""
        self._aim, self._ending, self.held = (-1, None, False), None, False
        self._accumulated = self._verify = False
        self._waiting.clear()
        self.reentrancy.reached = None
        self._release_hooks()
        self.norms.restore()
        if retire or not self.higher_order:
            _remove(self._handles)

    def at_output(self, this: _Pass, grads: Grads) -> Grads | None:
        self._waiting.discard(this)
        self._settled = False
        if this.share:
            this.share.trained = True
        running = backward_id()
        backward, first = self._first
        if backward != running or first is None:
            self._first = running, this
            self._begin(this)
        elif not (first.at_output and this.at_output) and not batch_shares.weigh_alike(first.share, this.share):
            _host.current.notice(
                "one backward pass of a prepared model covers batches that are split differently between the ranks, "
                "so some are weighed wrongly. Call backward() for each batch, or use drop_last=True and batch sizes "
                "that the number of ranks divides."
            )
        if this.at_output and (weight := batch_shares.weight_of(this.share)) != 1:
            return tuple(grad if grad is None else weighed(grad, weight) for grad in grads)
        return None

    def at_parameter(self, marks: dict[str, Any], grads: Grads) -> Grads | None:
        self._accumulated = True
        self._end_with_backward()
        if self.reentrancy.reached is not None:
            self.reentrancy.reached.append(id(marks))
        share, _ = self.aimed()
        # A parameter may belong to two prepared models; `marks` is its node's, and lets only one of them weigh it.
        if share is None or share.even or grads[0] is None or marks.get("nbddp.weighed") == backward_id():
            return None
        marks["nbddp.weighed"] = backward_id()
        share.trained = True
        return (weighed(grads[0], share.weight),)

    def before_step(self, stepped: set[int]) -> None:
        """Gradients that `autograd.grad` computed, and the user assigned, have been neither weighed nor averaged."""
        wrapper = self._wrapper()
        if not (wrapper is not None and self._handles and any(id(p) in stepped for p in self._parameters)):
            return
        if not self._settled and wrapper.require_backward_grad_sync:
            share, _ = self.aimed()
            mine = [p for p in self._parameters if id(p) in stepped]
            if share and not share.even:
                share.trained = True
                for parameter in mine:
                    if parameter.grad is not None:
                        parameter.grad = weighed(parameter.grad.detach(), share.weight)
            average_gradients(mine, wrapper.process_group)
            ddp_steps.share_buffers(wrapper)
        self._settled = False

    def _begin(self, this: _Pass) -> None:
        # DDP averages one backward pass for each forward pass. Any further one is ours.
        average = this.sync and not (this.reduced and self.reducer_waits)
        if torch.is_grad_enabled():
            self._verify = self.reducer_waits  # `create_graph=True`: what follows may miss a parameter
            if self._verify:
                self._hook()
        elif backward_is_whole():
            self.reducer_waits = False
            self._hold_hooks(this.sync)
        self.aim(None if this.at_output else this.share, average=average)
        self.norms.redirect(this.share, together=True)  # checkpointing runs them again
        if self._handles or self.norms.redirected or self._users_hooks:
            self._end_with_backward()  # from here, since a reentrant checkpoint's inner pass ends too early

    def _hold_hooks(self, sync: bool) -> None:
        if self._ending and self._ending():  # a pass inside another, which holds them
            return
        self._release_hooks()
        if (hooked := with_hooks(self._parameters)) and world.world_size() > 1:
            self._users_hooks = HeldHooks(hooked, averaged=sync and not self._unsynced)
        self._unsynced = not sync

    def _release_hooks(self) -> None:
        if self._users_hooks:
            self._users_hooks.put_back()
            self._users_hooks = None

    def _end_with_backward(self) -> None:
        if self._ending is None or self._ending() is None:
            end = functools.partial(Gradients._end, self)
            self._ending = weakref.ref(end)  # the engine drops it if the pass fails
            after_backward(end)

    @uncompiled
    def _end(self) -> None:
        wrapper, hooks = self._wrapper(), self._users_hooks
        self._release_hooks()
        self._finish_gradients(wrapper)
        if wrapper is not None:
            self.reentrancy.end_backward(wrapper)
            if hooks:
                hooks.run(wrapper.process_group)

    def _finish_gradients(self, wrapper: DistributedDataParallel | None) -> None:
        _, average = self.aimed()
        accumulated, self._accumulated, self._ending = self._accumulated, False, None
        if not self.held:
            self.norms.restore()
        if not accumulated or wrapper is None:
            return
        self._settled = True
        if not self.held:
            self._aim = (-1, None, False)
        ours = average or (self.higher_order and wrapper.require_backward_grad_sync)
        if ours and world.world_size() > 1:
            hyperparameters.averaging(wrapper)
            average_gradients([p for p in self._parameters if p.requires_grad], wrapper.process_group)
            ddp_steps.share_buffers(wrapper)
            if ddp_steps.unfinished_reduction(wrapper):  # it has been waiting for these gradients in vain
                ddp_steps.reset_reducer(wrapper)
                of_wrapper[wrapper].reducer_waits = False
        elif self._verify:
            self._verify = self.reducer_waits = False
            if wrapper.static_graph:
                raise RuntimeError(
                    "With static_graph=True, DDP gives wrong gradients after a use of create_graph=True, such as a "
                    "gradient penalty. Prepare the model with higher_order=True."
                )
            require_reduced(wrapper)
        self._verify = False

    def _survey(self, wrapper: DistributedDataParallel) -> None:
        found = [p for name, p in self.module.named_parameters() if name not in wrapper.parameters_to_ignore]
        if all(isinstance(p, nn.Parameter) for p in found):  # not so inside `functional_call`
            self._parameters = found
        self._state = [(p.requires_grad, p.dtype) for p in self._parameters]
        with torch.inference_mode(False):
            self._nodes = [get_gradient_edge(p).node for p in self._parameters if p.requires_grad]
        if hasattr(self, "norms"):
            self.norms.restore()
        self.norms: Norms = Norms(self.module, self._sync_batchnorm, self.higher_order)
        self.suspect = False  # set where the parameters may have been replaced, which `_state` would not show
        if self._handles:
            _remove(self._handles)
            self._hook()

    def _hook(self) -> None:
        if not self._handles:
            me = weakref.ref(self)
            self._handles += [n.register_prehook(functools.partial(_at_parameter, me, n.metadata)) for n in self._nodes]


def require_reduced(wrapper: DistributedDataParallel) -> None:
    if complaint := ddp_steps.unfinished_reduction(wrapper):
        raise RuntimeError(
            "The last backward pass left some of the prepared model's parameters without a gradient, so the ranks did "
            "not average theirs. For a gradient penalty or another use of create_graph=True, prepare the model with "
            "higher_order=True. For a model that skips layers, prepare it with find_unused_parameters=True."
        ) from complaint


@uncompiled
def _at_output(wrapper: object, gradients: Gradients, this: _Pass, grads: Grads) -> Grads | None:
    """The graph holds the wrapper, so that even a temporary one lives to see its backward pass."""
    return gradients.at_output(this, grads)


@uncompiled
def _at_parameter(owner: weakref.ref[Gradients], marks: Any, grads: Grads) -> Grads | None:
    """A parameter holds its owner weakly: it outlives the wrapper."""
    return gradients.at_parameter(marks, grads) if (gradients := owner()) else None


def _remove(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


@uncompiled
def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    watching = [gradients for gradients in everyone if gradients.higher_order]
    if watching and world.world_size() > 1:
        stepped = [id(p) for group in optimizer.param_groups for p in group["params"]]
        place = {key: index for index, key in enumerate(stepped)}
        # A set's order differs between ranks; the optimizer's does not.
        watching.sort(key=lambda gradients: [place.get(id(p), -1) for p in gradients.module.parameters()])
        for gradients in watching:
            gradients.before_step(set(place))
