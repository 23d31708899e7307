"""The models and the pause cycle behind `tms-integrations demo`. Nothing here is public."""

__all__: list[str] = []
