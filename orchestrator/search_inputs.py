"""Moved to inputs/held.py."""

from .inputs.held import AllocationInputs, changed_inputs, record_launch, unseen_config_problems

__all__ = ["AllocationInputs", "changed_inputs", "record_launch", "unseen_config_problems"]
