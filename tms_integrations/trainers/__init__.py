"""`offload()` inside training frameworks. Each module imports only its own framework."""

__all__: list[str] = []
