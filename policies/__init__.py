"""Policies read a view and return decisions. Rhapsody loads them by name, and users pass them to `Session`."""

from rhapsody.policies.autoscale import Autoscale
from rhapsody.policies.backfill import Backfill
from rhapsody.policies.fair_share import FairShare
from rhapsody.policies.power_budget import PowerBudget
from rhapsody.policies.watchdog import Watchdog

__all__ = ["Autoscale", "Backfill", "FairShare", "PowerBudget", "Watchdog"]
