"""Finds the memory that holds nothing but parameters which are about to be overwritten."""

from tms_integrations._memory import discardable_ranges as discardable_ranges
