"""Prefect blocks: settings and credentials, each building one library object."""

from greenroom.blocks.arena import ArenaBlock
from greenroom.blocks.evaluation import EvaluationBlock
from greenroom.blocks.hub import HubBlock
from greenroom.blocks.store import StoreBlock
from greenroom.blocks.target import TargetBlock

__all__ = ["ArenaBlock", "EvaluationBlock", "HubBlock", "StoreBlock", "TargetBlock"]
