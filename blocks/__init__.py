"""Prefect blocks: settings and credentials, each building one library object."""

from greenroom.blocks.sections import ArenaBlock, EvaluationBlock, HubBlock, StoreBlock, TargetBlock

__all__ = ["ArenaBlock", "EvaluationBlock", "HubBlock", "StoreBlock", "TargetBlock"]
