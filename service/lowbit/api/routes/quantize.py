"""The tensor routes: quantise, dequantise and select a scale."""

from lowbit.api.access import Role
from lowbit.api.routing import make_router

router = make_router("tensors", Role.CALLER)
