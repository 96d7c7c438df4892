"""The state that a decoder keeps between steps. Each layout is one subclass of `Cache`, listed in `CACHES`."""

from nbtools.bundle.state import CacheLayout
from nbtools.runtime.caches.cache import Cache
from nbtools.runtime.caches.dynamic import DynamicStateCache
from nbtools.runtime.caches.shared import IndirectKVCache, SharedKVCache
from nbtools.runtime.caches.static import StaticKVCache

CACHES: dict[CacheLayout, type[Cache]] = {
    CacheLayout.DYNAMIC: DynamicStateCache,
    CacheLayout.SHARED: SharedKVCache,
    CacheLayout.INDIRECT: IndirectKVCache,
    CacheLayout.STATIC: StaticKVCache,
}
