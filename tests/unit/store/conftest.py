from tests.support.store_fixtures import path, small_chunks

__all__ = ["path", "small_chunks"]
