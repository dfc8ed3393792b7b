"""Workflow files: the specs as YAML. See docs/workflows.md."""

from rhapsody.workflow.loading import Workflow, load

__all__ = ["Workflow", "load"]
