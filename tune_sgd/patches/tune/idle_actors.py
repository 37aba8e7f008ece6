"""Without this, a paused or stopped trial keeps the workers that it borrowed."""

import weakref
from typing import Any

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround

#: For each controller, its cached actors that have been told.
_told: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()


@workaround(CONTROLLER, "_maybe_add_actors")
def tell_idle_actors(controller: Any) -> Around:
    # Tune caches an actor without calling it. One that the next trial takes at once stays warm.
    yield None
    idle = {actor for each in controller._actor_cache._cached_objects.values() for actor in each}
    for actor in idle - _told.get(controller, set()):
        live = controller._actor_manager._live_actors_to_ray_actors_resources.get(actor)
        if live and hasattr(live[0], "_give_back"):
            live[0]._give_back.remote()
    _told[controller] = idle
