from tests.integration.mirror.conftest import here, name, skidway, source, target, there

__all__ = ["here", "name", "skidway", "source", "target", "there"]
