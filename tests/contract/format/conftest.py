from tests.support.store_fixtures import path

__all__ = ["path"]
