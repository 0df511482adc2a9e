"""Refusing a second derivative of an autograd function whose backward communicates."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeddp.errors import SafeDDPError


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        ctx.message = message
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise SafeDDPError(ctx.message)


def first_derivative_only(message: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a `backward(ctx, grad, saved_tensors)`. A forward that saves no tensor keeps its input as `ctx.source`.

    torch's once_differentiable cuts the result off from the graph, so `autograd.grad` goes around its error.
    """

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        def checked(ctx: Any, grad: Tensor) -> Any:
            saved = ctx.saved_tensors  # once, which is all that activation checkpointing allows
            with torch.no_grad():
                gradients = backward(ctx, grad, saved)
            if not torch.is_grad_enabled():
                return gradients
            sources = grad, *saved, getattr(ctx, "source", None)
            return tuple(each if each is None else _Refusal.apply(message, each, *sources) for each in gradients)

        return checked

    return decorate
