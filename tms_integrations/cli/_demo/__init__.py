"""The models and the pause cycle behind `tms-integrations demo`."""
